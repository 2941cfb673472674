"""PAGED_* variables in place of flags."""

import re

import pytest

from support.daemon import Daemon


def test_every_flag_of_serve_has_one(paged):
    """Each is given a value that only text can be, and must be named in the complaint."""
    usage = paged("serve", "--help").stdout
    flags = re.findall(r"^  (?:-\S+, )?--(?:\[no-\])?([\w-]+)(?: (\S+))?", usage, re.MULTILINE)
    checked = [name for name, value in flags if value in ("", "N", "X", "SECONDS") or "|" in value]
    assert len(checked) > 40
    for name in checked:
        variable = "PAGED_" + name.upper().replace("-", "_")
        result = paged("serve", env={variable: "?"})
        assert result.returncode == 2
        assert f"{variable} " in result.stderr


def test_a_daemon_needs_no_arguments_and_flags_win(build_dir, tiny_model, tmp_path):
    env = {
        "PAGED_MODEL": str(tiny_model),
        "PAGED_DEVICE": "cpu",
        "PAGED_LOAD_FORMAT": "dummy",
        "PAGED_SERVED_MODEL_NAME": '["one", "two"]',
        "PAGED_API_KEY": "[a key, and no list]",
        "PAGED_MAX_MODEL_LEN": "1K",
        "PAGED_ENABLE_PREFIX_CACHING": "false",
        "PAGED_BLOCK_SIZE": "16",
        "PAGED_MAX_NUM_SEQS": "",
        "PAGED_UDS": str(tmp_path / "socket"),  # yields to the --port that a Daemon gives
    }
    with Daemon(build_dir, ["--block-size=32"], tmp_path / "log", env) as daemon:
        assert daemon.get("/v1/models").status == 401
        models = daemon.get("/v1/models", {"authorization": "Bearer [a key, and no list]"}).json()["data"]
        assert [(model["id"], model["max_model_len"]) for model in models] == [("one", 1024), ("two", 1024)]
        (layout,) = [name for name in daemon.metrics() if name.startswith("vllm:cache_config_info{")]
        assert 'block_size="32"' in layout
        assert 'enable_prefix_caching="False"' in layout


@pytest.mark.parametrize(
    ("port", "complaint"), [("tcp://192.0.2.1:8000", "MODEL is missing"), ("http", "PAGED_PORT must")]
)
def test_the_variable_of_a_kubernetes_service_is_no_port(paged, port, complaint):
    assert complaint in paged("serve", env={"PAGED_PORT": port}).stderr
