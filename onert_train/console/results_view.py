"""What stands at the end of a run or an evaluation."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from rich.text import Text

from ..kernels.arrays import Array
from ..runtime.inspection import OperatorTime
from ..tasks.figures import TITLES, Evaluation, OutputFigures
from ..training.results import History
from .figures import capital, in_words, metric_value
from .screen import Cell, Screen, counted, number, percent

_MOST_CLASS_ROWS, _MOST_MIXUPS = 40, 10


def summary(evaluation: Evaluation) -> str:
    figures = f"loss {number(evaluation.loss)}", *in_words(evaluation.accuracy, evaluation.metrics)
    return f"{', '.join(figures)} on {counted(evaluation.samples, 'sample')}"


def show_outcome(screen: Screen, history: History) -> None:
    for output in history.after.outputs if history.after else ():
        _show_class_metrics(screen, output)
    _show_before_and_after(screen, history)
    screen.line()
    if history.final:
        part = "validation" if history.info.validation_samples else "training"
        screen.line(f"The model as written, on the {part} data: {summary(history.final)}", "bold")


def _show_before_and_after(screen: Screen, history: History) -> None:
    before, after, info = history.before, history.after, history.info
    if not (before and after):
        return
    part = "validation sample" if info.validation_samples else "training sample"
    share = f" of {info.samples:,}" * (
        not info.validation_samples and before.samples < info.samples
    )
    rows = [("Loss", number(before.loss), number(after.loss))]
    rows += [
        (f"Loss at '{name}'", number(loss), number(output.loss))
        for (name, loss), output in zip((before.losses or {}).items(), after.outputs, strict=False)
    ]
    for key, value in (after.metrics or {}).items():
        was = (before.metrics or {}).get(key)
        rows.append((capital(TITLES[key]), metric_value(key, was), metric_value(key, value)))
    if before.accuracy is not None:
        rows.append(("Accuracy", percent(before.accuracy), percent(after.accuracy)))
    screen.line()
    screen.table([f"On {counted(before.samples, part)}{share}", ">Before", ">After"], rows)


def show_evaluation(screen: Screen, title: str, evaluation: Evaluation) -> None:
    screen.heading(f"{title}: {summary(evaluation)}")
    for output in evaluation.outputs:
        figures = [f"{output.loss_name} {number(output.loss)}"]
        figures += in_words(output.accuracy, output.metrics)
        figures += [f"top-{output.top_k} accuracy {percent(output.top_k_accuracy)}"] * bool(
            output.top_k
        )
        screen.line(f"Output '{output.name}': {', '.join(figures)}")
        if output.confusion is not None:
            _show_classes(screen, output, output.confusion)
        _show_class_metrics(screen, output)


def _show_class_metrics(screen: Screen, output: OutputFigures) -> None:
    if not (metrics := output.class_metrics):
        return
    by_class = {
        i: row for i, row in enumerate(zip(*metrics.values(), strict=True)) if row[0] is not None
    }
    shown = list(by_class)
    screen.line()
    if len(shown) > _MOST_CLASS_ROWS:
        shown = sorted(shown, key=by_class.__getitem__)[:_MOST_CLASS_ROWS]
        screen.line(f"The {len(shown)} worst classes; --report has all.")
    rows = [(class_name(output, i), *map(percent, by_class[i])) for i in shown]
    screen.table(["Class", *(f">{TITLES[key]}" for key in metrics)], rows)


def class_name(output: OutputFigures, index: int) -> str:
    return output.class_names[index] if index < len(output.class_names) else str(index)


def class_figures(confusion: Array) -> dict[str, Array]:
    """A share without cases, such as the precision of a class that is never predicted, is 0."""
    hits, true, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(true, 1),
        "f1": 2 * hits / np.maximum(true + predicted, 1),
        "support": true,
    }


def occurring_classes(confusion: Array) -> list[int]:
    return [int(i) for i in np.flatnonzero(confusion.sum(axis=0) + confusion.sum(axis=1))]


def _show_classes(screen: Screen, output: OutputFigures, confusion: Array) -> None:
    figures, classes = class_figures(confusion), occurring_classes(confusion)
    shown = classes
    screen.line()
    if len(classes) > _MOST_CLASS_ROWS:
        present = [i for i in classes if figures["support"][i]]
        shown = sorted(present, key=lambda i: figures["recall"][i])[:_MOST_CLASS_ROWS]
        screen.line(f"The {len(shown)} classes with the lowest recall; --report has all.")
    screen.table(
        ["Class", ">Precision", ">Recall", ">F1", ">Samples"],
        [
            (
                class_name(output, i),
                *(percent(figures[f][i]) for f in ("precision", "recall", "f1")),
                str(figures["support"][i]),
            )
            for i in shown
        ],
    )
    cell_width = 2 + len(str(max(confusion.max(), classes[-1])))
    if len(classes) <= _MOST_CLASS_ROWS and 16 + cell_width * len(classes) <= screen.console.width:
        screen.heading("Confusion matrix: true classes down, predicted ones across")
        rows: list[Sequence[Cell]] = [
            (
                " ".join(dict.fromkeys((str(i), class_name(output, i)[:10]))),
                *(
                    Text(
                        str(confusion[i, j]),
                        "green" if i == j else "" if confusion[i, j] else "dim",
                    )
                    for j in classes
                ),
            )
            for i in classes
        ]
        screen.table(["", *(f">{j}" for j in classes)], rows)
        return
    screen.heading("Confusion matrix: the largest entries off its diagonal")
    wrong = confusion - np.diag(confusion.diagonal())
    largest = (
        divmod(int(flat), len(wrong)) for flat in np.argsort(-wrong, axis=None)[:_MOST_MIXUPS]
    )
    screen.table(
        ["True", "Predicted", ">Samples"],
        [
            (class_name(output, i), class_name(output, j), str(wrong[i, j]))
            for i, j in largest
            if wrong[i, j]
        ],
    )


def show_profile(screen: Screen, profile: Sequence[OperatorTime], steps: int) -> None:
    """Per operator in the order of their time, then per kind of operator."""
    if not profile or not steps:
        return
    each = {
        p.label: np.array(
            [p.forward_seconds, p.forward_flops, p.backward_seconds, p.backward_flops]
        )
        for p in profile
    }
    kinds: defaultdict[str, Array] = defaultdict(lambda: np.zeros(4))
    for name, figures in each.items():
        kinds[name.partition("_")[2] or name] += figures
    total = sum(figures[0] + figures[2] for figures in each.values())

    def cells(seconds: float, flops: float) -> tuple[str, str]:
        return (
            f"{1000 * seconds / steps:.3f}" if seconds else "",
            f"{flops / seconds / 1e9:.1f}" if flops else "",
        )

    for title, entries in ("Operator", each), ("Kind", kinds):
        screen.heading(f"Profile by {title.lower()}: ms per step, summed over the workers")
        ranked = sorted(entries.items(), key=lambda entry: -entry[1][0] - entry[1][2])
        screen.table(
            [title, ">Forward ms", ">GFLOP/s", ">Backward ms", ">GFLOP/s", ">Share"],
            [
                (name, *cells(*f[:2]), *cells(*f[2:]), f"{(f[0] + f[2]) / total:.1%}")
                for name, f in ranked
            ],
        )
