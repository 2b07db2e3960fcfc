"""Prints text that a language model generates."""

import re
import sys
from collections.abc import Iterable, Sequence

from ..tasks.generation import GenerationExample
from .screen import Screen, escape_controls

_MAX_EXAMPLE_LENGTH = 200  # In characters.


def print_stream(pieces: Iterable[str]) -> None:
    """Print pieces of text as they arrive.

    A pipe gets them unchanged. In a terminal, control characters other than newlines and tabs
    are escaped, so that the model's output cannot control it.
    """
    for piece in pieces:
        escaped = re.sub(r"[^\n\t]+", lambda match: escape_controls(match[0]), piece)
        print(escaped if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)


def show_examples(screen: Screen, examples: Sequence[GenerationExample]) -> None:
    """Show what the model answers to some prompts before and after training."""
    for example in examples:
        rows = [("Prompt", example.prompt)]
        if example.target.strip():
            rows.append(("Wanted", example.target))
        rows += [("Before", example.before), ("After", example.after)]
        screen.line()
        screen.key_values([(title, _shorten(text)) for title, text in rows])


def _shorten(text: str) -> str:
    """Return the start of a text, on one line."""
    text = " ".join(text.split())
    if len(text) > _MAX_EXAMPLE_LENGTH:
        return f"{text[:_MAX_EXAMPLE_LENGTH]} ..."
    return text or "(nothing)"
