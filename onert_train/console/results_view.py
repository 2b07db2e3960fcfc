"""The tables of metrics that are printed at the end of a training run or an evaluation.

A table header that starts with ">" right-aligns its column.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from rich.text import Text

from ..kernels.arrays import Array
from ..tasks.metrics.definitions import get_metric_definition
from ..tasks.metrics.results import Evaluation, FalseAccepts, OutputMetrics
from ..training.results import History, RunInfo
from .class_metrics import MAX_CLASS_ROWS, show_class_metrics, show_thresholds
from .formatting import (
    capitalize_title,
    format_count,
    format_metric_value,
    format_metrics,
    format_number,
    format_percent,
)
from .screen import Cell, Screen

_MAX_CONFUSED_PAIRS = 10
# A row of the confusion matrix begins with its class's index and the start of its name.
_MATRIX_NAME_LENGTH = 10
_MATRIX_LABEL_WIDTH = 16
_MATRIX_CELL_PADDING = 2


def show_outcome(screen: Screen, history: History) -> None:
    """Print a run's metrics by class, before and after training, and for the written model."""
    if history.after:
        for position, output in enumerate(history.after.outputs):
            before = history.before.outputs[position] if history.before else None
            show_class_metrics(screen, output, before)
    if history.before and history.after:
        _show_before_and_after(screen, history.before, history.after, history.info)
    screen.line()
    if history.final and history.final is not history.after:
        split = "validation" if history.info.validation_samples else "training"
        summary = _summarize(history.final)
        screen.line(f"Final model, on the {split} data: {summary}", "bold")


def show_evaluation(screen: Screen, title: str, evaluation: Evaluation) -> None:
    """Print the total loss and metrics, and then those of each output and class."""
    if evaluation.outputs:
        screen.heading(f"{title}: {_summarize(evaluation)}")
    for output in evaluation.outputs:
        phrases = [f"{output.loss_name} {format_number(output.loss)}"]
        phrases += format_metrics(output.accuracy, output.metrics)
        if output.top_k:
            phrases.append(f"top-{output.top_k} accuracy {format_percent(output.top_k_accuracy)}")
        screen.line(f"Output '{output.name}': {', '.join(phrases)}")
        show_class_metrics(screen, output)
        if output.confusion is not None and output.confusion.any():
            _show_confusion(screen, output, output.confusion)
        show_thresholds(screen, output)
    if evaluation.false_accepts:
        _show_false_accepts(screen, evaluation.false_accepts)


def _show_false_accepts(screen: Screen, rates: Sequence[FalseAccepts]) -> None:
    screen.heading(f"False accepts in {60 * rates[0].hours:,.1f} minutes of background audio")
    rows = [(f"{rate.min_score:g}", f"{rate.count:,}", f"{rate.per_hour:,.1f}") for rate in rates]
    screen.table([">--min-score", ">False accepts", ">Per hour"], rows)


def _summarize(evaluation: Evaluation) -> str:
    """Return a phrase such as "loss 0.3100, accuracy 91.20% on 500 samples"."""
    phrases = [f"loss {format_number(evaluation.loss)}"]
    phrases += format_metrics(evaluation.accuracy, evaluation.metrics)
    return f"{', '.join(phrases)} on {format_count(evaluation.samples, 'sample')}"


def _show_before_and_after(
    screen: Screen, before: Evaluation, after: Evaluation, info: RunInfo
) -> None:
    noun = "validation sample" if info.validation_samples else "training sample"
    title = f"On {format_count(before.samples, noun)}"
    if not info.validation_samples and before.samples < info.samples:
        title += f" of {info.samples:,}"
    screen.line()
    show_comparison(screen, title, {"Before": before, "After": after})


def show_comparison(screen: Screen, title: str, evaluations: Mapping[str, Evaluation]) -> None:
    """Print two evaluations side by side, each below its heading."""
    before, after = evaluations.values()
    rows = [("Loss", format_number(before.loss), format_number(after.loss))]
    for (name, loss), output in zip((before.losses or {}).items(), after.outputs, strict=False):
        rows.append((f"Loss at '{name}'", format_number(loss), format_number(output.loss)))
    for key, value in (after.metrics or {}).items():
        label = capitalize_title(get_metric_definition(key).title)
        initial = (before.metrics or {}).get(key)
        rows.append((label, format_metric_value(key, initial), format_metric_value(key, value)))
    if before.accuracy is not None:
        rows.append(("Accuracy", format_percent(before.accuracy), format_percent(after.accuracy)))
    screen.table([title, *(f">{heading}" for heading in evaluations)], rows)


def _show_confusion(screen: Screen, output: OutputMetrics, confusion: Array) -> None:
    """Print the confusion matrix, or only its most frequent errors if it does not fit."""
    classes = output.list_confused_classes()
    cell_width = _MATRIX_CELL_PADDING + len(str(max(confusion.max(), classes[-1])))
    width = _MATRIX_LABEL_WIDTH + cell_width * len(classes)
    if len(classes) > MAX_CLASS_ROWS or width > screen.console.width:
        _show_most_confused_pairs(screen, output, confusion)
        return
    rows: list[Sequence[Cell]] = []
    for true in classes:
        name = output.get_class_name(true)[:_MATRIX_NAME_LENGTH]
        label = name if name == str(true) else f"{true} {name}"
        counts = [
            _style_count(confusion[true, predicted], true == predicted) for predicted in classes
        ]
        rows.append((label, *counts))
    screen.heading("Confusion matrix: true classes down, predicted ones across")
    screen.table(["", *(f">{predicted}" for predicted in classes)], rows)


def _style_count(count: int, is_correct: bool) -> Text:
    if is_correct:
        return Text(str(count), "green")
    return Text(str(count), "" if count else "dim")


def _show_most_confused_pairs(screen: Screen, output: OutputMetrics, confusion: Array) -> None:
    errors = confusion - np.diag(confusion.diagonal())
    rows = []
    for flat_index in np.argsort(-errors, axis=None)[:_MAX_CONFUSED_PAIRS]:
        true, predicted = divmod(int(flat_index), len(errors))
        if count := errors[true, predicted]:
            rows.append((output.get_class_name(true), output.get_class_name(predicted), str(count)))
    screen.heading("Confusion matrix: the largest entries off its diagonal")
    screen.table(["True", "Predicted", ">Samples"], rows)
