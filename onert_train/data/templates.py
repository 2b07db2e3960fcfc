"""Chat templates, which come with a model's files and so run in Jinja's sandbox."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from ..errors import DataError, ModelError, import_extra

Message = Mapping[str, Any]
Render = Callable[[Sequence[Message], bool], str]
"""The text of some messages and, if that is asked for, of the opening of an answer."""

_PROBE = "Hello there"


def _raise(message: object) -> NoReturn:
    raise ValueError(message)


def jinja_template(source: str, start: str, end: str) -> Render:
    """With the texts of the start token and the stop token."""
    sandbox = import_extra("jinja2.sandbox", "text", "A chat template")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    environment.globals.update(
        raise_exception=_raise, strftime_now=time.strftime, bos_token=start, eos_token=end
    )
    try:
        # `generation` only marks the answers, which are found here without it.
        template = environment.from_string(
            re.sub(r"(?<=\{%)(-?\s*)(end)?generation\b", _as_condition, source)
        )
    except Exception as error:
        raise ModelError(f"the chat template is damaged ({error})") from None

    def render(messages: Sequence[Message], opens_answer: bool) -> str:
        try:
            return str(template.render(messages=messages, add_generation_prompt=opens_answer))
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"the chat template fails on it ({error})") from None

    def with_parts(messages: Sequence[Message], opens_answer: bool) -> str:
        parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return render(parts, opens_answer)

    problem = "it leaves the user's text out"
    for way in render, with_parts:  # Templates that also take pictures may want a list of parts.
        try:
            if _PROBE in way([{"role": "user", "content": _PROBE}], True):
                return way
        except DataError as error:
            problem = (
                str(error).removeprefix("the chat template ").replace("on it", "on a greeting")
            )
    raise ModelError(f"the chat template cannot be used: {problem}")


def _as_condition(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")


def affix_template(affixes: Mapping[str, tuple[str, str]]) -> Render:
    """`affixes` stand around the text of each role. The assistant's are under `model`."""

    def render(messages: Sequence[Message], opens_answer: bool) -> str:
        roles = ("model" if m["role"] == "assistant" else m["role"] for m in messages)
        around = (affixes[r] if any(affixes.get(r, ())) else affixes["user"] for r in roles)
        turns = (a + m["content"] + b for m, (a, b) in zip(messages, around, strict=True))
        return "".join(turns) + affixes["model"][0] * opens_answer

    return render


def no_template(end: str) -> Render:
    """An answer follows its prompt at once."""
    endings = {"assistant": end, "system": "\n\n"}
    return lambda messages, _: "".join(m["content"] + endings.get(m["role"], "") for m in messages)
