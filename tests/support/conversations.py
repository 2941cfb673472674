"""Seeded conversations with all that chat templates branch on."""

import random
from typing import Any

PIECES = [
    *["Hello", "what is 2 + 2?", " ", "  ", "\n", "\n\n", "\t", "\r\n", "'", '"', "\\", "<b>&amp;</b>", "{{ x }}"],
    *["héllo", "Straße", "日本語", "😀", "e\u0301", "\u00a0", "\u2028", "\u3000", "\x00", "\x1f", "\x7f", "\u200b"],
    *["<think>", "</think>", "<tool_response>", "</tool_response>", "/no_think", "<|im_end|>"],
]
NAMES = ["get_weather", "search", "run_code", "météo"]
KEYS = ["city", "unit", "count", "items", "type", "größe", "Zeta"]
KWARGS = {
    "enable_thinking": [True, False],
    "thinking": [True, False],
    "reasoning_effort": ["low", "high"],
    "date_string": ["1 May 2030"],
    "tools_in_user_message": [True, False],
    "builtin_tools": [["browser", "python"], ["search", "code_interpreter"]],
    "documents": [[{"title": "A", "text": "b <c>"}]],
}


def text(rng: random.Random) -> str:
    return "".join(rng.choices(PIECES, k=rng.randint(0, 5)))


def json_value(rng: random.Random, depth: int = 0) -> Any:
    kind = rng.randrange(7 if depth < 2 else 5)
    if kind == 5:
        return [json_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    if kind == 6:
        return json_object(rng, depth + 1)
    real = rng.choice([0.1, 3.0, rng.random() * 10 ** rng.randint(-20, 20)])
    return [text(rng), text(rng), rng.randint(-5, 10**12), real, rng.choice([True, False, None])][kind]


def json_object(rng: random.Random, depth: int = 0) -> dict[str, Any]:
    return {key: json_value(rng, depth) for key in rng.sample(KEYS, rng.randint(0, 3))}


def schema(rng: random.Random, kind: str, depth: int = 0) -> dict[str, Any]:
    def inner() -> dict[str, Any]:
        kinds = ["string", "integer", "number", "boolean"] + ["array", "object"] * (depth < 2)
        return schema(rng, rng.choice(kinds), depth + 1)

    result: dict[str, Any] = {"type": kind}
    if kind == "object":
        result["properties"] = {key: inner() for key in rng.sample(KEYS, rng.randint(0, 3))}
        result["required"] = [key for key in result["properties"] if rng.random() < 0.5]
    if kind == "array":
        result["items"] = inner()
    if depth and rng.random() < 0.8:
        result["description"] = text(rng)
    if depth and rng.random() < 0.4:
        extras = {"enum": ["a", text(rng)], "default": json_value(rng), "nullable": True, "type": [kind, "null"]}
        result.update([rng.choice([*extras.items(), ("oneOf", [{"type": "string"}, {"type": "number"}])])])
    return result


def tool(rng: random.Random, name: str) -> dict[str, Any]:
    function = {"name": name, "description": text(rng), "parameters": schema(rng, "object")}
    return {"type": "function", "function": function}


def tool_call(rng: random.Random) -> dict[str, Any]:
    function = {"name": rng.choice(NAMES), "arguments": json_object(rng)}
    return {"id": f"{rng.randrange(10**9):09}", "type": "function", "function": function}


def conversation(rng: random.Random, n_turns: int) -> dict[str, Any]:
    """The arguments of a render. Some are ones that a template will refuse."""
    has_tools, has_parts = rng.random() < 0.5, rng.random() < 0.2

    def message(role: str, **fields: Any) -> dict[str, Any]:
        parts = [{"type": "text", "text": text(rng)} for _ in range(rng.randint(1, 2))]
        return {"role": role, "content": parts if has_parts else text(rng), **fields}

    def assistant(**fields: Any) -> dict[str, Any]:
        if rng.random() < 0.3:
            fields[rng.choice(["reasoning_content", "thinking"])] = text(rng)
        return message("assistant", **fields)

    messages = [message("system")] if rng.random() < 0.5 else []
    for _ in range(n_turns):
        messages.append(message("user" if rng.random() < 0.95 else "system"))
        if has_tools and rng.random() < 0.6:
            calls = [tool_call(rng) for _ in range(rng.choice([1, 1, 1, 2]))]
            messages.append(assistant(tool_calls=calls, **rng.choice([{}, {"content": ""}, {"content": None}])))
            messages += [message("tool", tool_call_id=call["id"], name=call["function"]["name"]) for call in calls]
        messages.append(assistant())
    ending = rng.choice(["prompt", "prompt", "continue", "closed"])
    return {
        "messages": messages[:-1] if ending == "prompt" else messages,
        "tools": [tool(rng, name) for name in rng.sample(NAMES, rng.randint(1, 3))] if has_tools else None,
        "kwargs": {key: rng.choice(values) for key, values in KWARGS.items() if rng.random() < 0.15},
        "add_generation_prompt": ending == "prompt",
        "continue_final_message": ending == "continue",
    }
