"""The program itself, `paged generate` and `paged status`."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from support.scripted_server import ScriptedServer
from support.terminal import Terminal

DOCS = Path(__file__).resolve().parents[2] / "docs"


def test_version_and_help(paged):
    assert re.fullmatch(r"paged \d+\.\d+\.\d+\n", paged("--version").stdout)
    commands = re.findall(r"^  (\w+) ", paged("--help").stdout, re.MULTILINE)
    assert set(commands) == {"serve", "chat", "generate", "bench", "pull", "status", "completion", "manual"}
    for command in commands:
        assert re.search(rf"Usage: paged {command}\s", paged("help", command).stdout)


def flags_of(paged, command):
    """A switch that starts on is given as its --no- form."""
    spellings = re.findall(r"^  (?:(-\S+), )?(--\S+)", paged(command, "--help").stdout, re.MULTILINE)
    assert spellings
    return {name.replace("[no-]", "no-") for names in spellings for name in names if name.startswith("--")}


def flags_in(page):
    return set(re.findall(r"`(--[\w-]+)", (DOCS / page).read_text()))


@pytest.mark.parametrize("command", ["chat", "generate", "pull", "status"])
def test_the_manual_names_every_flag(paged, command):
    assert flags_of(paged, command) <= flags_in("cli.md")


def test_the_manual_names_exactly_the_flags_of_serve(paged):
    def plain(flags):
        return {flag.replace("--no-", "--") for flag in flags}

    assert plain(flags_of(paged, "serve")) == plain(flags_in("serve.md")) - {"--flag"}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "Usage: paged COMMAND"),
        (["sevre"], "did you mean 'serve'?"),
        (["generate", "--max-token", "1"], "did you mean --max-tokens?"),
        (["generate", "--chat", "--token-ids", "1"], "exclude each other"),
        (["pull"], "MODEL is missing"),
    ],
)
def test_misuse_exits_with_2(paged, arguments, complaint):
    result = paged(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_generate_sends_its_flags_and_nothing_else(paged, scripted, pb):
    result = paged("generate", "a", "b", env={"PAGED_URL": scripted.url, "PAGED_API_KEY": "k"})
    assert (result.returncode, result.stdout, result.stderr) == (0, "re: a b", "")
    assert scripted.requests == [pb.GenerateRequest(prompt="a b")]
    assert scripted.metadata["authorization"] == "Bearer k"

    fields = {"max_tokens": 5, "temperature": 0, "top_p": 0.5, "top_k": -1, "min_p": 0.25, "seed": -(2**62)}
    fields |= {"repetition_penalty": 1.5, "chat_template_kwargs": "{}"}
    flags = [f"--{name}={value}" for name, value in fields.items()] + ["--stop=x", "--stop=y", "--ignore-eos"]
    result = paged("generate", "--url", scripted.url, "--chat", "--stats", *flags, input="two\nlines\n")
    messages = [{"role": "user", "content": "two\nlines\n"}]
    assert scripted.requests[1] == pb.GenerateRequest(messages=messages, stop=["x", "y"], ignore_eos=True, **fields)
    assert re.fullmatch(r"\[3 tokens, [\d.]+ tokens/s, first in \d+ ms; prompt of 7, 4 cached\]\n", result.stderr)


def test_generate_is_exact_in_a_pipe_and_safe_on_a_terminal(paged, build_dir, scripted):
    scripted.script = lambda *_: iter([{"text": "a\x1b[2J\0b"}])
    assert paged("generate", "--url", scripted.url, "x").stdout == "a\x1b[2J\0b"
    with Terminal([build_dir / "bin/paged", "generate", "--url", scripted.url, "x"]) as terminal:
        assert terminal.wait() == 0
        assert terminal.output == b"a^[[2J^@b\r\n"


def test_generate_over_a_unix_socket(paged, pb, tmp_path_factory):
    with ScriptedServer(pb, f"unix:{tmp_path_factory.mktemp('uds')}/s") as server:
        assert paged("generate", "--url", server.url, "x").stdout == "re: x"


def test_generate_stops_the_server_s_work_on_ctrl_c(build_dir, scripted):
    scripted.script = scripted.stall
    command = [build_dir / "bin/paged", "generate", "--url", scripted.url, "x"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(5) == b"begun"
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert scripted.abandoned.wait(30)


def test_generate_stops_when_it_cannot_write(build_dir, scripted):
    scripted.script = scripted.stall
    with open("/dev/full", "w") as full:
        command = [build_dir / "bin/paged", "generate", "--url", scripted.url, "x"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=30)
    assert result.returncode == 1
    assert "No space left" in result.stderr


def test_generate_gives_the_daemon_s_tokens(paged, tiny_daemon):
    wanted = tiny_daemon.generate(prompt_token_ids=[1, 2, 3], max_tokens=9, temperature=0, ignore_eos=True).token_ids
    flags = ["--max-tokens=9", "--temperature=0", "--ignore-eos", "--token-ids"]
    assert paged("generate", "--url", tiny_daemon.url, *flags, "[1, 2,3]").stdout == " ".join(map(str, wanted)) + "\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--token-ids", "1 2x"], "'2x' is not a token id"),
        (["--token-ids", "4294967296"], "is not a token id"),
        (["--token-ids", "320"], "320"),
        (["--api-key", "a\nb", "x"], "control character"),
        (["--top-p", "2", "x"], "top_p"),
        ([""], "empty"),
    ],
)
def test_generate_names_what_is_wrong(paged, tiny_daemon, arguments, complaint):
    result = paged("generate", "--url", tiny_daemon.url, *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr


def test_status_reports_the_daemon_s_figures(paged, serve, tiny_model):
    flags = ["--load-format=dummy", "--served-model-name=a b", "--kv-cache-tokens=1024", "--api-key=k"]
    url = serve(tiny_model, *flags).url
    assert paged("generate", "--url", url, "hello").returncode == 1
    assert paged("generate", "--url", url, "--api-key=k", "--max-tokens=3", "--ignore-eos", "hello").returncode == 0
    report = paged("status", "--url", url, "--api-key=k").stdout
    for part in (
        "a b, context of 1024 tokens",
        "0 waiting, 1 finished",
        "held of 1024 tokens",
        "5 in prompts",
        "3 generated",
    ):
        assert part in report

    without_key = paged("status", "--url", url)
    assert without_key.returncode == 0
    assert "HTTP 401" in without_key.stdout


def test_status_fails_without_a_server(paged, refusing_address):
    result = paged("status", "--url", refusing_address)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Connection refused" in result.stderr
