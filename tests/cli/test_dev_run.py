"""`./dev run`. It builds in the checkout, which is why only --full runs it."""

import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from support.daemon import wait_until
from support.terminal import Terminal

pytestmark = pytest.mark.full
BUILD_SECONDS = 1200
ADDRESS = r"listening on ([\d.]+):(\d+)"


@pytest.fixture
def command(tiny_model):
    return [Path(__file__).resolve().parents[2] / "dev", "run", tiny_model, "--load-format=dummy", "--device=cpu"]


def is_stopped(output):
    host, port = re.search(ADDRESS, output).groups()
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) != 0


def test_without_a_terminal_it_ends_after_the_answer(command):
    result = subprocess.run(command, input="", capture_output=True, text=True, timeout=BUILD_SECONDS, check=True)
    assert result.stdout.startswith(">>> What is")
    assert re.search(r"\[\d+ tokens?", result.stderr)
    assert is_stopped(result.stderr)


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_on_a_terminal_the_daemon_outlives_ctrl_c_but_not_the_script(command, ending):
    with Terminal(command) as terminal:
        terminal.expect(r"\[\d+ tokens?", BUILD_SECONDS)
        terminal.type_at_prompt("never mind")
        terminal.expect("never mind")
        terminal.type("\x03")
        terminal.type_at_prompt("again\r")
        terminal.expect(r"\[\d+ tokens?")
        if ending:
            terminal.process.send_signal(ending)
        else:
            terminal.type_at_prompt("\x04")
        assert terminal.wait() == -(ending or 0)
        wait_until(lambda: is_stopped(terminal.output.decode()), "the daemon's end")
