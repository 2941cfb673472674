"""Models from the hub, as published, against transformers."""

import pytest

from support.parity import Reference, continue_greedily

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse keeper has three duties: to keep the lamp lit, to keep the log, and to keep watch for ships in "
    "trouble. On the night of the great storm the oil ran low, the pages of the log were soaked through, and the fog "
    "was so thick that nothing could be seen from the gallery. The keeper went down the 212 steps to the store room, "
    "where a barrel, a coil of rope and an old ship's bell had stood for years. Then she had an idea. "
)


@pytest.fixture(params=[SMOL, "distilbert/distilgpt2"])
def folder(request):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            request.param, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"cannot fetch {request.param}: {error}")


def test_alone_batched_in_chunks_and_after_preemption(folder, dtype, device, serve):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(folder)(TEXT * 2).input_ids
    reference = Reference(folder, dtype, device)
    daemon = serve(folder, "--dtype", dtype, "--max-num-batched-tokens", 100, "--kv-cache-tokens", 320)

    [alone] = continue_greedily(daemon, [ids[:20]], 12)
    [chunked] = continue_greedily(daemon, [ids[1:130]], 3, prompt_logprobs=1)
    assert daemon.metrics()["vllm:num_preemptions_total"] == 0
    # Five pages: the first four prompts take them all, and each then needs another.
    batch = continue_greedily(daemon, [ids[n : 2 * n] for n in (50, 55, 63, 65, 64)], 18)
    assert daemon.metrics()["vllm:num_preemptions_total"] > 0
    reference.check([alone, chunked, *batch])


@pytest.mark.parametrize("folder", [SMOL], indirect=True)
def test_a_chat_with_default_flags_ends_by_itself(folder, serve):
    daemon = serve(folder)
    question = {"role": "user", "content": "What is the capital of France? Answer briefly."}
    reply = daemon.generate(messages=[question], temperature=0, max_tokens=40)
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"
