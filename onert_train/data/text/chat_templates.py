"""Chat templates, which render a list of messages as the text that a language model sees."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from ...errors import DataError, ModelError, import_extra
from .chats import Message, Tools

ChatTemplate = Callable[[Sequence[Message], Tools, bool], str]
"""A function `(messages, tools, add_generation_prompt)`. The flag appends an answer's opening."""

_TEST_MESSAGE = "Hello there"
_RENDER_FAILURE = "the chat template fails on it"
_GENERATION_TAG = re.compile(r"(?<=\{%)(-?\s*)(end)?generation\b")


def make_jinja_template(source: str, start_token: str, end_token: str) -> ChatTemplate:
    """Return a Hugging Face chat template, after checking that it can render a user's message."""
    template = _compile_jinja(source, start_token, end_token)

    def render(messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        try:
            text = template.render(
                messages=messages, tools=tools or None, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"{_RENDER_FAILURE} ({error})") from None
        return str(text)

    def render_as_parts(
        messages: Sequence[Message], tools: Tools, add_generation_prompt: bool
    ) -> str:
        """Render with each content as a list of parts, which multimodal templates may need."""
        messages = [
            {**message, "content": [{"type": "text", "text": message["content"]}]}
            for message in messages
        ]
        return render(messages, tools, add_generation_prompt)

    problem = "it leaves the user's text out"
    for candidate in render, render_as_parts:
        try:
            if _TEST_MESSAGE in candidate([{"role": "user", "content": _TEST_MESSAGE}], (), True):
                return candidate
        except DataError as error:
            problem = str(error).replace(_RENDER_FAILURE, "fails on a greeting")
    raise ModelError(f"the chat template cannot be used: {problem}")


def _compile_jinja(source: str, start_token: str, end_token: str) -> Any:
    """Compile a template as `transformers` does. It comes with a model, so it is sandboxed."""
    sandbox = import_extra("jinja2.sandbox", "text", "A chat template")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _format_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=time.strftime,
        bos_token=start_token,
        eos_token=end_token,
    )
    try:
        return environment.from_string(_GENERATION_TAG.sub(_replace_generation_tag, source))
    except Exception as error:
        raise ModelError(f"the chat template is damaged ({error})") from None


def _replace_generation_tag(tag: re.Match[str]) -> str:
    """Turn `{% generation %}` into `{% if true %}`, which plain Jinja understands.

    The tag only marks the assistant's answers, and `ChatFormat` finds those without it.
    """
    return tag[1] + ("endif" if tag[2] else "if true")


def _format_json(value: object, **options: Any) -> str:
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


def _raise_exception(message: object) -> NoReturn:
    raise ValueError(message)


def make_affix_template(affixes: Mapping[str, tuple[str, str]]) -> ChatTemplate:
    """Return a template that puts each role's prefix and suffix around its messages.

    The assistant's affixes are under "model". A role without affixes gets the user's.
    """

    def render(messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        text = ""
        for message in messages:
            role = "model" if message["role"] == "assistant" else message["role"]
            prefix, suffix = affixes[role] if any(affixes.get(role, ())) else affixes["user"]
            text += prefix + message["content"] + suffix
        if add_generation_prompt:
            text += affixes["model"][0]
        return text

    return render


def make_plain_template(end_token: str) -> ChatTemplate:
    """Return the template for a model that has none: an answer directly follows its prompt."""
    suffixes = {"assistant": end_token, "system": "\n\n"}

    def render(messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        return "".join(
            message["content"] + suffixes.get(message["role"], "") for message in messages
        )

    return render
