"""Chats from records in the usual forms: messages, ShareGPT, prompt and completion, and Alpaca.

The errors raised here lack a subject. The caller puts the record's location in front of them.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...errors import DataError
from ..tabular.json_records import normalize_keys

Message = Mapping[str, Any]
"""One turn of a chat, with at least a "role" and a "content"."""

Tools = Sequence[Mapping[str, Any]]
"""The functions that a model may call, each described by a JSON schema."""


class Chat(list[Message]):
    """The turns of a chat, and the tools that its template describes to the model."""

    __slots__ = ("tools",)

    def __init__(self, messages: Sequence[Message], tools: Tools = ()) -> None:
        super().__init__(messages)
        self.tools = tools


Document = str | Chat
"""One sample for a language model: a plain text or a chat."""

PROMPT_KEYS = ("instruction", "prompt", "question", "input", "context")  # Several are joined.
ANSWER_KEYS = ("completion", "output", "response", "answer")
FLAT_FORMS = "prompt and completion; instruction, input and output; or text"

CHAT_KEYS = ("messages", "conversations", "conversation")
_LABEL_KEYS = {"label", "category", "intent"}
_ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


def get_fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a record's fields that are not null, by their normalised keys."""
    return normalize_keys({key: value for key, value in record.items() if value is not None})


def parse_document(record: object, text_key: str | None) -> Document:
    """Return the text or chat in a record. With `text_key`, that field is taken as a plain text."""
    if isinstance(record, str):
        return record
    fields = get_fields(record) if isinstance(record, Mapping) else {"messages": record}
    if text_key is not None:
        if text_key.casefold() not in fields:
            raise DataError(f"has {_list_filled_keys(fields)}, but needs {text_key}")
        return _parse_text(fields[text_key.casefold()])

    chat = next((fields[key] for key in CHAT_KEYS if key in fields), None)
    if chat is not None:
        return _complete_chat(parse_messages(chat), fields)
    prompts = [fields[key] for key in PROMPT_KEYS if fields.get(key, "") != ""]
    answer = next((fields[key] for key in ANSWER_KEYS if key in fields), None)
    if prompts and answer is not None:
        return _complete_chat(_join_prompts_and_answer(prompts, answer), fields)
    if "text" in fields:
        if label_keys := _LABEL_KEYS & fields.keys():
            raise DataError(
                f"has a text and a {min(label_keys)}. To teach that answer, give --label-column "
                f"{min(label_keys)}; to learn the texts alone, give --text-column text"
            )
        return _parse_text(fields["text"])
    if prompts:
        raise DataError("has a prompt, but no completion or output")
    raise DataError(f"has {_list_filled_keys(fields)}, but needs messages; {FLAT_FORMS}")


def parse_prompt(record: object, text_key: str | None) -> Chat:
    """Return the chat that a record asks the model to continue, without any final answer."""
    if isinstance(record, str):
        return Chat(parse_messages(record) if record.strip() else [])
    fields = get_fields(record) if isinstance(record, Mapping) else {"messages": record}
    keys = (text_key.casefold(),) if text_key else (*CHAT_KEYS, *PROMPT_KEYS, "text")
    parts = [fields[key] for key in keys if fields.get(key, "") != ""]
    if not parts:
        wanted = text_key or "messages, a prompt or a text"
        raise DataError(f"has {_list_filled_keys(fields)}, but needs {wanted}")
    if len(parts) > 1 and "text" in fields:
        parts.pop()
    messages = _join_prompts(parts)
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    return Chat(_with_system_prompt(messages, fields), parse_tools(fields.get("tools")))


def find_used_keys(fields: Mapping[str, Any]) -> set[str]:
    """Return the keys of a record that `parse_document` reads, if it is given no `text_key`."""
    chat_keys = [key for key in CHAT_KEYS if key in fields]
    answer_keys = [key for key in ANSWER_KEYS if key in fields]
    if chat_keys:
        return {chat_keys[0], "system", "tools"}
    if answer_keys and any(fields.get(key, "") != "" for key in PROMPT_KEYS):
        return {*PROMPT_KEYS, answer_keys[0], "system", "tools"}
    return {"text"}


def parse_messages(chat: object) -> list[Message]:
    """Return a chat with standard keys and roles. A string is one message of the user."""
    if isinstance(chat, str):
        return [{"role": "user", "content": chat}]
    if not (isinstance(chat, list | tuple) and chat and all(isinstance(m, Mapping) for m in chat)):
        raise DataError("needs its messages as a list of objects, each with a role and a content")
    return [_parse_message(get_fields(message)) for message in chat]


def make_prompt(prompt: object, tools: object) -> Chat:
    """Return a text or a list of messages as a chat with these tools."""
    try:
        return Chat(parse_messages(prompt), parse_tools(tools))
    except DataError as error:
        raise DataError(f"the prompt {error}") from None


def get_tools(chat: object) -> Tools:
    return chat.tools if isinstance(chat, Chat) else ()


def _parse_message(fields: dict[str, Any]) -> Message:
    """Return one message. ShareGPT calls its role "from" and its content "value"."""
    role = str(fields.get("role", fields.get("from", ""))).strip().casefold()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise DataError(f"has the role '{role}'; the roles are system, user, assistant and tool")
    content = fields.get("content", fields.get("value"))
    if content is None and "tool_calls" not in fields:
        raise DataError(f"has a message of the {role} without a content")
    role = sys.intern(role)
    return fields | {"role": role, "content": "" if content is None else _parse_text(content)}


def _join_prompts_and_answer(prompts: Sequence[object], answer: object) -> list[Message]:
    """Return a chat from a prompt and its answer. Each may be text, or a list of messages."""
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer}]
    return _join_prompts(prompts) + parse_messages(answer)


def _join_prompts(prompts: Sequence[object]) -> list[Message]:
    """Return a list of messages as it is, or else all the texts as one message of the user."""
    if isinstance(prompts[0], list):
        return parse_messages(prompts[0])
    return parse_messages("\n\n".join(map(_parse_text, prompts)))


def _with_system_prompt(messages: list[Message], fields: Mapping[str, Any]) -> list[Message]:
    """Return the messages after the record's system prompt, unless they have their own."""
    if fields.get("system") and messages[0]["role"] != "system":
        return [{"role": "system", "content": _parse_text(fields["system"])}, *messages]
    return messages


def _complete_chat(messages: list[Message], fields: Mapping[str, Any]) -> Chat:
    """Add the record's system prompt and tools, and check that its messages can be trained on."""
    messages = _with_system_prompt(messages, fields)
    if fields.get("history") or any(message.get("weight", 1) != 1 for message in messages):
        raise DataError("has a history or a weight, which are not supported; give plain messages")
    answers = [message for message in messages[1:] if message["role"] == "assistant"]
    if not answers:
        raise DataError("has no answer to learn: no message of the assistant follows another")
    if not all(message["content"].strip() or message.get("tool_calls") for message in answers):
        raise DataError("has an empty answer")
    return Chat(messages, parse_tools(fields.get("tools")))


def parse_tools(tools: object) -> Tools:
    """Return a list of tools. Datasets may hold it as a string of JSON."""
    if isinstance(tools, str) and tools:
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if not tools:
        return ()
    if not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
        raise DataError("needs its tools as a list of JSON objects")
    return list(tools)


def _parse_text(content: object) -> str:
    """Return a string, a number, or a list of parts such as {"text": ...} as one text."""
    if isinstance(content, str):
        return content
    if isinstance(content, int | float):
        return json.dumps(content)
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(_parse_text(part["text"]) for part in content)
    raise DataError(f"has {content!r:.60} where a text is needed")


def _list_filled_keys(fields: Mapping[str, Any]) -> str:
    return ", ".join(key for key, value in fields.items() if value != "") or "nothing"
