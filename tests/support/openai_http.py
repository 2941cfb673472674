"""The OpenAI routes without a client library, which would hide the exact bytes."""

import json
from typing import Any

import pytest

from support.daemon import Daemon

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


def whole(daemon: Daemon, path: str, **body: Any) -> Any:
    response = daemon.post(path, body)
    assert response.status == 200, response.body
    return response.json()


def error_of(daemon: Daemon, path: str, body: object, status: int = 400) -> Any:
    """The error that a request gets, after checking its shape."""
    response = daemon.post(path, body)
    assert response.status == status, response.body[:500]
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def refusal(daemon: Daemon, path: str, body: object, status: int = 400) -> str:
    return error_of(daemon, path, body, status)["message"]


def parse_events(body: bytes) -> list[Any]:
    *events, done, rest = body.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and "\n" not in event for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def chunks(daemon: Daemon, path: str, **body: Any) -> list[Any]:
    response = daemon.post(path, body | {"stream": True})
    assert response.status == 200, response.body
    assert response.headers["content-type"].startswith("text/event-stream")
    return parse_events(response.body)


def merge(into: dict[str, Any], piece: dict[str, Any]) -> None:
    """Texts and lists are appended, and tool calls matched by their index. Nothing else may come twice."""
    for key, value in piece.items():
        if value is None or key == "index":
            continue
        if key == "tool_calls":
            calls = into.setdefault(key, [])
            for call in value:
                if call["index"] == len(calls):
                    calls.append({})
                merge(calls[call["index"]], call)
        elif isinstance(value, dict):
            merge(into.setdefault("message" if key == "delta" else key, {}), value)
        else:
            into[key] = into[key] + value if key in into else value


def essence(choice: Any) -> Any:
    """Leaves out what may differ between a whole choice and its joined deltas: blanks, and random ids."""
    if isinstance(choice, list):
        return [essence(item) for item in choice]
    if isinstance(choice, dict):
        return {k: essence(v) for k, v in choice.items() if v not in (None, "") and k not in ("index", "id")}
    return choice


def both_ways(daemon: Daemon, path: str, **body: Any) -> Any:
    """The whole reply, after checking that the stream adds up to it. The request must be repeatable."""
    reply = whole(daemon, path, **body, cache_salt=f"whole {hash(repr(body))}")
    *stream, last = chunks(
        daemon, path, **body, cache_salt=f"stream {hash(repr(body))}", stream_options={"include_usage": True}
    )
    joined: list[dict[str, Any]] = [{} for _ in reply["choices"]]
    for chunk in stream:
        (choice,) = chunk["choices"]
        assert "finish_reason" not in joined[choice["index"]], "a chunk came after the choice's last"
        assert (chunk["id"], chunk["usage"]) == (last["id"], None)
        merge(joined[choice["index"]], choice)
    assert [choice["index"] for choice in reply["choices"]] == list(range(len(joined)))
    assert essence(rounded(joined)) == essence(reply["choices"])
    assert (last["choices"], last["usage"]) == ([], reply["usage"])
    return reply


def rounded(value: Any) -> Any:
    """Two runs may be batched differently, which moves the last digits of a logprob."""
    if isinstance(value, list):
        return [rounded(item) for item in value]
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return pytest.approx(value, abs=0.02) if isinstance(value, float) else value
