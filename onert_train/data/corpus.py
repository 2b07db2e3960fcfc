"""What a language model learns from, before it is tokens: plain texts and chats."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from .cells import read_lines, read_text, require_decoded
from .columns import Column
from .folders import by_part, ending_in, files_in, held_out_of
from .templates import Message
from .texts import JSON_SUFFIXES, Wanted, text_rows

PLAIN_SUFFIXES = (".txt", ".md", ".text")
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input", "context")  # Several are joined.
_ANSWERS = ("completion", "output", "response", "answer")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_FORMS = "messages; prompt and completion; instruction, input and output; or text"

Item = str | Sequence[Message]


class Corpus(Column):
    dtype, has_values = np.dtype(np.str_), False

    def __init__(self, items: Mapping[str, Item], origin: str) -> None:
        """`items` are by their places, for messages."""
        if not items:
            raise DataError(f"{origin} has no texts")
        self.items, self.origin, self.shape = items, origin, (len(items),)


def corpus_of(records: Iterable[object], origin: str) -> Corpus:
    """From Python's texts, records or lists of messages."""
    return _corpus({f"{origin}, item {n}": record for n, record in enumerate(records)}, origin)


def read_corpora(path: Path, text_column: Wanted, label_column: Wanted) -> list[Corpus]:
    """What trains, and any that is held out. Of a folder, the JSON files or else the plain ones."""
    if not path.is_dir():
        return [_read(path, [path], text_column, label_column)]
    files = files_in(path)
    files = ending_in(JSON_SUFFIXES, files) or ending_in(PLAIN_SUFFIXES, files)
    parts = by_part(files, lambda file: [*file.relative_to(path).parts[:-1], file.stem])
    if "train" not in parts:
        return [_read(path, files, text_column, label_column)]
    sides = parts["train"] + parts.get(None, []), held_out_of(parts)
    return [_read(path, own, text_column, label_column) for own in sides if own]


def _read(path: Path, paths: Sequence[Path], text_column: Wanted, label_column: Wanted) -> Corpus:
    """A label is a text's answer."""
    records = {place: r for own in paths for place, r in _records(own, text_column).items()}
    if label_column is not None:
        names = {"prompt": text_column or "text", "completion": label_column}
        records, text_column = {p: _renamed(r, names, p) for p, r in records.items()}, None
    corpus = _corpus(records, str(path), text_column)
    corpus.paths = paths
    return corpus


def _renamed(record: object, names: Mapping[str, object], place: str) -> dict[str, object]:
    fields = _folded(record) if isinstance(record, Mapping) else {}
    for name in (name for name in names.values() if str(name).casefold() not in fields):
        raise DataError(f"{place} has no column with the name {name}")
    return {new: fields[str(old).casefold()] for new, old in names.items()}


def _corpus(records: Mapping[str, object], origin: str, text_column: Wanted = None) -> Corpus:
    items = {}
    for place, record in records.items():
        try:
            items[place] = _item(record, text_column)
        except DataError as error:
            raise DataError(f"{place} {error}") from None
    return Corpus({place: item for place, item in items.items() if item}, origin)


def _records(path: Path, text_column: Wanted) -> dict[str, object]:
    suffix, text = path.suffix.lower(), read_text(path).replace("\r\n", "\n")
    if suffix in (".csv", ".tsv"):
        return _of_table(path, text_column)
    if suffix not in JSON_SUFFIXES and not text.lstrip().startswith('{"'):
        for number, line in enumerate(text.split("\n"), start=1):
            require_decoded(
                line[max(0, line.find("\N{REPLACEMENT CHARACTER}") - 30) :][:60], path, number
            )
        return {str(path): text if text.strip() else ""}
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        return {f"{path}, line {n}": _parsed(line, path, n) for n, line in read_lines(path).items()}
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise DataError(f"{path} is not UTF-8; save it as that")
    if isinstance(whole, list) and not (
        whole and isinstance(whole[0], dict) and "role" in whole[0]
    ):
        return {f"{path}, item {n}": record for n, record in enumerate(whole, start=1)}
    return {f"{path}, line 1": whole}


def _parsed(line: str, path: Path, number: int) -> object:
    try:
        return json.loads(require_decoded(line, path, number))
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{path}, line {number} is not JSON ({getattr(error, 'msg', 'too deep')})"
        ) from None


def _of_table(path: Path, text_column: Wanted) -> dict[str, object]:
    known = {*_PROMPTS, *_ANSWERS, str(text_column or "text").casefold()}
    rows = list(dropwhile(lambda row: known.isdisjoint(map(str.casefold, row[1])), text_rows(path)))
    if not rows:
        raise DataError(f"{path} needs a header with {_FORMS.partition('; ')[2]}")
    (_, header), records = rows[0], dict[str, object]()
    for line, cells in rows[1:]:
        if any(cells[len(header) :]):
            raise DataError(
                f"{path}, line {line} has more columns than the header; a text "
                "that holds the separator needs quotes around it"
            )
        decoded = (require_decoded(cell, path, line) for cell in cells)
        records[f"{path}, line {line}"] = dict(zip(header, decoded, strict=False))
    return records


def _folded(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(key).strip().casefold(): value for key, value in record.items() if value is not None
    }


def _item(record: object, text_column: Wanted) -> Item:
    if isinstance(record, str):
        return record
    fields = _folded(record) if isinstance(record, Mapping) else {"messages": record}
    name, answer = (
        str(text_column or "text").casefold(),
        next((k for k in _ANSWERS if k in fields), None),
    )
    chat = next((fields[key] for key in _CHATS if key in fields), None)
    asked = [fields[key] for key in _PROMPTS if fields.get(key, "") != ""]
    if text_column is None and chat is not None:
        messages = as_messages(chat)
    elif text_column is None and answer and asked:
        is_chat = isinstance(asked[0], list)
        messages = as_messages(asked[0] if is_chat else "\n\n".join(map(_text, asked)))
        reply = fields[answer]
        messages += as_messages(
            reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
        )
    elif name in fields:
        if text_column is None and (labels := {"label", "category", "intent"} & fields.keys()):
            raise DataError(
                f"has a text and a {min(labels)}. To teach that answer, give --label-column "
                f"{min(labels)}; to learn the texts alone, give --text-column text"
            )
        return _text(fields[name])
    else:
        if asked and text_column is None:
            raise DataError("has a prompt, but no completion or output")
        filled = ", ".join(key for key, value in fields.items() if value != "") or "nothing"
        raise DataError(f"has {filled}, but needs {text_column or _FORMS}")
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(fields["system"])})
    if fields.get("history") or any(message.get("weight", 1) != 1 for message in messages):
        raise DataError("has a history or a weight, which are not supported; give plain messages")
    answers = [message for message in messages[1:] if message["role"] == "assistant"]
    if not answers:
        raise DataError("has no answer to learn: no message of the assistant follows another")
    if not all(message["content"].strip() or message.get("tool_calls") for message in answers):
        raise DataError("has an empty answer")
    return messages


def _text(content: object) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(_text(part["text"]) for part in content)
    if not isinstance(content, str | int | float):
        raise DataError(f"has {content!r:.60} where a text is needed")
    return content if isinstance(content, str) else json.dumps(content)


def as_messages(chat: object) -> list[Message]:
    """A text is one message of the user."""
    if isinstance(chat, str):
        return [{"role": "user", "content": chat}]
    if not (isinstance(chat, list | tuple) and chat and all(isinstance(m, Mapping) for m in chat)):
        raise DataError("needs its messages as a list of objects, each with a role and a content")
    messages = list[Message]()
    for fields in map(_folded, chat):
        role = str(fields.get("role", fields.get("from", ""))).strip().casefold()
        role, content = _ROLES.get(role, role), fields.get("content", fields.get("value"))
        if role not in ("system", "user", "assistant", "tool"):
            raise DataError(
                f"has the role '{role}'; the roles are system, user, assistant and tool"
            )
        if content is None and "tool_calls" not in fields:
            raise DataError(f"has a message of the {role} without a content")
        messages.append(
            fields | {"role": role, "content": _text("" if content is None else content)}
        )
    return messages
