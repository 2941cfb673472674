"""A page on disk serves the model that computed it, and no other."""

import os
import shutil

import pytest

from support.checkpoints import edit_json


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama-biases"), tmp_path / "model")


@pytest.fixture
def finds_pages(serve, folder, tmp_path):
    def run(*flags, **env):
        with serve(folder, "--kv-disk-dir", tmp_path / "pages", "--kv-cache-tokens", 1024, *flags, env=env) as daemon:
            return daemon.generate(prompt_token_ids=range(200), max_tokens=1).usage.cached_tokens > 0

    assert not run()
    return run


def test_flags(finds_pages):
    assert not finds_pages("--dtype", "float16")
    assert not finds_pages("--block-size", 128)
    assert not finds_pages("--quantization", "fp8")
    assert not finds_pages("--kv-cache-dtype", "fp8", "--attention-backend", "auto")
    assert not finds_pages("--load-format", "dummy")
    assert not finds_pages("--load-format", "dummy", "--seed", 1)
    assert finds_pages("--load-format", "dummy")
    assert finds_pages("--max-num-seqs", 3, "--max-model-len", 500)


def test_only_deterministic_pages_depend_on_the_instruction_set(finds_pages, serve, folder):
    on_cpu = ["--device", "cpu", "--attention-backend", "auto"]
    if "portable kernels" in serve(folder, *on_cpu).log:
        pytest.skip("this processor has one instruction set")
    finds_pages(*on_cpu)
    assert finds_pages(*on_cpu, PAGED_CPU_ISA="portable")
    assert not finds_pages(*on_cpu, "--deterministic")
    assert finds_pages(*on_cpu, "--deterministic", "--threads", 3)
    assert not finds_pages(*on_cpu, "--deterministic", PAGED_CPU_ISA="portable")


def test_settings(finds_pages, folder):
    edit_json(folder / "config.json", lambda config: config.update(transformers_version="9.9"))
    assert finds_pages()
    edit_json(folder / "config.json", lambda config: config["rope_parameters"].update(rope_theta=10001.0))
    assert not finds_pages()
    edit_json(folder / "config.json", lambda config: config.update(rms_norm_eps=1e-3))
    assert not finds_pages()


def test_settings_of_experts_and_fp8(finds_pages, folder):
    def finds_pages_with(**settings):
        edit_json(folder / "config.json", lambda config: config.update(settings))
        return finds_pages("--load-format", "dummy")

    assert not finds_pages_with(model_type="qwen3_moe", num_experts=8, moe_intermediate_size=16)
    assert finds_pages_with(router_aux_loss_coef=0.5)
    assert not finds_pages_with(num_experts_per_tok=2)
    assert not finds_pages_with(norm_topk_prob=True)
    assert not finds_pages_with(mlp_only_layers=[0])
    assert not finds_pages_with(mlp_only_layers=[1])
    assert not finds_pages_with(quantization_config={"quant_method": "fp8"})
    assert not finds_pages_with(quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})


def test_the_same_weights_in_another_file(finds_pages, folder):
    shutil.copyfile(folder / "model.safetensors", folder / "copy")
    os.replace(folder / "copy", folder / "model.safetensors")
    assert finds_pages()


def test_one_bit_of_the_weights_under_the_old_date(finds_pages, folder):
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, before.st_size - 4000)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), before.st_size - 4000)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not finds_pages()
