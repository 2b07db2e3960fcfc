"""What a model says of each sample, and what it gets wrong, as tables."""

from collections.abc import Sequence

import numpy as np

from ..graph.ir import show
from ..kernels.arrays import Array
from ..tasks.answers import Answer, Predictions
from ..tasks.figures import Mistake
from .screen import Screen, counted, number

_MOST_MISTAKES, _MOST_SAMPLES, _LONGEST_TEXT = 20, 1000, 70


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:20]}...{text[23 - _LONGEST_TEXT :]}"


def _share(answer: Answer) -> str:
    return "" if answer.score is None else f"{answer.score:.1%}"


def show_array(screen: Screen, name: str, array: Array) -> None:
    screen.heading(f"'{name}' {show(array.shape)}; give -o FILE to keep it")
    screen.lines(
        np.array2string(array, precision=4, suppress_small=True, threshold=200).split("\n")
    )


def show_answers(screen: Screen, predictions: Predictions) -> None:
    names = predictions.samples or [f"row {row}" for row in range(len(predictions.answers))]
    samples = list(zip(map(_short, names[:_MOST_SAMPLES]), predictions.answers, strict=False))
    screen.line()
    if predictions.job == "detect":
        rows = [
            (name * (not position), a.label, _share(a), *(f"{v:.0f}" for v in a.box or []))
            if a.box
            else (name, a.label, *[""] * 5)
            for name, answers in samples
            for position, a in enumerate(answers or [Answer("nothing found", None)])
        ]
        screen.table(["Sample", "Class", ">Score", ">Left", ">Top", ">Right", ">Bottom"], rows)
    elif predictions.job == "reconstruct":
        screen.table(
            ["Sample", ">Mean squared error"], [(n, number(a.score)) for n, (a,) in samples]
        )
    else:
        title = "Classes by their share" if predictions.job == "segment" else "Likeliest classes"
        words = [
            (n, ", ".join(f"{a.label} {_share(a)}".strip() for a in own)) for n, own in samples
        ]
        screen.table(["Sample", title], words)
    if len(names) > _MOST_SAMPLES:
        screen.line(f"These are the first {_MOST_SAMPLES:,} of {len(names):,}; -o FILE keeps all.")


def show_mistakes(screen: Screen, mistakes: Sequence[Mistake], is_written: bool) -> None:
    shown, has_outputs = mistakes[:_MOST_MISTAKES], len({m.output for m in mistakes}) > 1
    more = f"; these are the worst{', and --mistakes FILE keeps all' * (not is_written)}"
    screen.heading(counted(len(mistakes), "mistake") + more * (len(shown) < len(mistakes)))
    rows = [
        (
            m.sample,
            _short(m.text or ""),
            m.output * has_outputs,
            m.expected,
            m.found,
            number(m.loss),
        )
        for m in shown
    ]
    screen.table(["Sample", "Text", "Output", "Expected", "Found", ">Loss"], rows)
