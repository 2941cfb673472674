"""The man page as groff sets it, and completion as the shells run it."""

import re
import shutil
import subprocess

import pytest

from support.terminal import Terminal


def run(*command, input=None):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=60, check=True)
    assert result.stderr == ""
    return result.stdout


def flags_of(paged, command):
    return set(re.findall(r"^  (?:-\S+, )?--(?:\[no-\])?([\w-]+)", paged(command, "--help").stdout, re.MULTILINE))


def test_the_man_page_sets_without_warnings_and_has_every_flag(paged):
    page = run("groff", "-man", "-ww", "-Tascii", "-P-cbu", input=paged("manual").stdout)
    for command in re.findall(r"^  (\w+) ", paged("--help").stdout, re.MULTILINE):
        section = re.search(rf"^paged {command}\b.*?(?=^\S)", page, re.MULTILINE | re.DOTALL)[0]
        assert flags_of(paged, command) <= set(re.findall(r"--(?:\[no-\])?([\w-]+)", section))


CASES = [
    ("se", ["serve"]),
    ("serve --kv-cache-d", ["--kv-cache-dtype"]),
    ("serve MODEL --device c", ["cpu", "cuda"]),
    ("serve --no-enable-pre", ["--no-enable-prefix-caching"]),
    ("status --kv", []),
    ("completion z", ["zsh"]),
]


@pytest.mark.parametrize(("typed", "offered"), [*CASES, ("serve --log-format = j", ["json"])])
def test_bash(paged, typed, offered):
    ask = f'COMP_WORDS=(paged {typed}); COMP_CWORD={len(typed.split())}; _paged; echo "${{COMPREPLY[@]}}"'
    assert run("bash", input=paged("completion", "bash").stdout + ask).split() == offered


@pytest.mark.full
@pytest.mark.parametrize(("typed", "offered"), CASES)
def test_fish(paged, typed, offered):
    output = run("fish", "--no-config", input=paged("completion", "fish").stdout + f"complete -C 'paged {typed}'")
    assert [line.split("\t")[0] for line in output.splitlines()] == offered


@pytest.mark.full
def test_zsh(paged, tmp_path):
    run("zsh", "--version")
    (tmp_path / "_paged").write_text(paged("completion", "zsh").stdout)
    with Terminal(["zsh", "-f"]) as terminal:
        terminal.type(
            f'fpath=({tmp_path} $fpath); autoload compinit; compinit -uD; paged() echo "<$*>"; echo $((6 * 7))!\r'
        )
        terminal.expect("42!")
        terminal.type("paged ser\t--kv-cache-d\tfp8_\t\r")
        terminal.expect("<serve --kv-cache-dtype=fp8_e4m3>")
