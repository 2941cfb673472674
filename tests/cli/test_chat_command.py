"""`paged chat`, through pipes and on a terminal."""

import grpc
import pytest

from support.scripted_server import ScriptedServer
from support.terminal import Terminal

UP, LEFT, CTRL_A, CTRL_C, CTRL_D, BACKSPACE = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x7f"
FIGURES = r"\[3 tokens, [\d.]+ tokens/s"


def test_piped_lines_make_a_conversation(paged, scripted):
    result = paged(
        "chat", "--url", scripted.url, "--system-prompt=be brief", "one", input="\ntwo\\\nlines\r\n/etc/hosts"
    )
    assert (result.returncode, result.stdout) == (0, "re: one\nre: two\nlines\nre: /etc/hosts\n")
    assert scripted.conversation() == [
        ("system", "be brief"),
        ("user", "one"),
        ("assistant", "re: one"),
        ("user", "two\nlines"),
        ("assistant", "re: two\nlines"),
        ("user", "/etc/hosts"),
    ]


def test_clear_keeps_the_system_prompt_and_exit_leaves(paged, scripted):
    result = paged("chat", "--url", scripted.url, "--system-prompt=s", input="a\n/clear\n/what\nb\n/exit\nc\n")
    assert scripted.conversation() == [("system", "s"), ("user", "b")]
    assert "forget the conversation" in result.stderr


def test_reasoning_is_shown_apart_and_not_sent_back(paged, scripted):
    scripted.script = lambda *_: iter([{"reasoning_content": "hm"}, {"reasoning_content": "m"}, {"text": "yes"}])
    result = paged("chat", "--url", scripted.url, input="a\nb\n")
    assert result.stdout == "yes\nyes\n"
    assert result.stderr.startswith("Thinking: hmm\n\n")
    assert scripted.conversation()[1] == ("assistant", "yes")


def test_nothing_from_the_server_reaches_the_terminal_as_a_control(paged, scripted):
    hostile = "\x1b]0;x\x07\x9b2J\r\x08é"

    def script(_, context):
        yield {"reasoning_content": hostile, "text": hostile}
        context.abort(grpc.StatusCode.INTERNAL, hostile)

    scripted.script = script
    result = paged("chat", "--url", scripted.url, "a")
    assert (result.returncode, result.stdout) == (1, "^[]0;x^G\ufffd2J^Hé\n")
    assert result.stderr.count("^[]0;x^G\ufffd2J") == 2


def test_a_model_without_a_template_is_refused_at_once(paged, scripted):
    scripted.info["has_chat_template"] = False
    result = paged("chat", "--url", scripted.url)
    assert result.returncode == 1
    assert "no chat template" in result.stderr


def test_chat_with_the_daemon(paged, tiny_daemon):
    result = paged("chat", "--url", tiny_daemon.url, "--max-tokens=5", "--ignore-eos", input="hello\nagain\n")
    assert result.returncode == 0
    assert result.stderr.count("[5 tokens, cut off at the limit") == 2


@pytest.fixture
def terminal(build_dir, scripted):
    with Terminal([build_dir / "bin/paged", "chat", "--url", scripted.url], {"LC_ALL": "C"}) as running:
        yield running
        running.type_at_prompt(CTRL_D)
        assert running.wait() == 0
        assert running.settings() == running.settings_before


def send(terminal, keys):
    terminal.type_at_prompt(keys + "\r")
    terminal.expect(FIGURES)


def test_lines_can_be_edited_and_recalled(terminal, scripted):
    send(terminal, f"r語é{BACKSPACE}n{LEFT}ü{CTRL_A}g")
    send(terminal, f"{UP}!")
    assert [text for role, text in scripted.conversation() if role == "user"] == ["gr語ün", "gr語ün!"]


def test_a_paste_is_one_message(terminal, scripted):
    send(terminal, "see \x1b[200~a:\r\tb\\\r\rc\x1b[201~?")
    assert scripted.conversation() == [("user", "see a:\n\tb\\\n\nc?")]


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(terminal, scripted):
    scripted.script = scripted.stall
    terminal.type_at_prompt("long\r")
    terminal.expect("begun")
    terminal.type(CTRL_C)
    terminal.expect("stopped after 1 token")
    assert scripted.abandoned.wait(30)

    scripted.script = scripted.echo
    terminal.type_at_prompt("never mind")
    terminal.expect("never mind")
    terminal.type(CTRL_C)
    send(terminal, "short")
    assert scripted.conversation() == [("user", "long"), ("assistant", "begun"), ("user", "short")]


def test_the_chat_outlives_a_refusal_and_a_restart(terminal, scripted, pb):
    send(terminal, "first")
    scripted.script = lambda _, context: context.abort(grpc.StatusCode.INVALID_ARGUMENT, "too long")
    terminal.type_at_prompt("refused\r")
    terminal.expect("paged chat: too long")
    scripted.stop()
    with ScriptedServer(pb, scripted.url) as restarted:
        send(terminal, "second")
        assert restarted.conversation() == [("user", "first"), ("assistant", "re: first"), ("user", "second")]
