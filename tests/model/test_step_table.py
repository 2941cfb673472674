"""The forward pass alone. If these pass and test_parity.py fails, the fault is in the engine or the server."""

import subprocess

import pytest

from support.checkpoints import SPECS, VOCAB_SIZE
from support.parity import Continuation, Reference, random_prompts

N_NEW = 12


@pytest.fixture
def check_driver(dtype, device, checkpoint, build_dir, pytestconfig):
    def check(name, pool_tokens=0):
        continuations = [Continuation(prompt) for prompt in random_prompts([1, 300, 63, 64, 65, 7, 129], VOCAB_SIZE)]
        arguments = [checkpoint(name), device, dtype, pytestconfig.getoption("--attention-backend"), pool_tokens, N_NEW]
        result = subprocess.run(
            [build_dir / "tests/model_step_driver", *map(str, arguments)],
            input="".join(" ".join(map(str, item.prompt)) + "\n" for item in continuations),
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        for index, token, logprob in map(str.split, result.stdout.splitlines()):
            item = continuations[int(index)]
            item.scores.append((len(item.prompt) + len(item.tokens), int(token), float(logprob)))
            item.tokens.append(int(token))
        assert {len(item.tokens) for item in continuations} == {N_NEW}
        Reference(checkpoint(name), dtype, device).check(continuations)

    return check


@pytest.mark.full
@pytest.mark.parametrize("name", SPECS)
def test_forward_pass_matches_transformers(name, check_driver):
    check_driver(name)


def test_pages_beyond_2_to_the_31_elements(check_driver, device):
    """The driver uses the last pages. The keys of one layer alone are that many: 128 for each token."""
    if device == "cpu":
        pytest.skip("needs 16 GiB of a GPU's memory")
    check_driver("mistral", pool_tokens=2**31 // 128 + 2**15)
