"""What a language model says."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..tasks.language.generating import Prompt
from .screen import Screen, inert

_LONGEST = 200


class Shown(NamedTuple):
    prompt: Prompt
    asked: str
    wanted: str


def stream(pieces: Iterable[str]) -> None:
    """A pipe gets the text as it is. A terminal must not obey what a model writes."""
    for piece in pieces:
        shown = re.sub(r"[^\n\t]+", lambda run: inert(run[0]), piece)
        print(shown if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)


def show_answers(
    screen: Screen, prompts: Sequence[Shown], before: Sequence[str], after: Sequence[str]
) -> None:
    for shown, *answers in zip(prompts, before, after, strict=True):
        texts = (" ".join(text.split()) for text in (shown.asked, shown.wanted, *answers))
        cut = (text[:_LONGEST] + " ..." * (len(text) > _LONGEST) for text in texts)
        rows = zip(("Prompt", "Wanted", "Before", "After"), cut, strict=True)
        screen.line()
        screen.facts(
            [(title, text or "(nothing)") for title, text in rows if title != "Wanted" or text]
        )
