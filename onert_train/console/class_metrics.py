"""The tables of an evaluated output's metrics by class and by score threshold.

A table header that starts with ">" right-aligns its column.
"""

from collections.abc import Mapping

from ..tasks.metrics.definitions import find_main_key, get_metric_definition
from ..tasks.metrics.results import OutputMetrics
from .formatting import capitalize_title, format_metric_value, format_percent
from .screen import Screen

MAX_CLASS_ROWS = 40


def show_class_metrics(
    screen: Screen, output: OutputMetrics, before: OutputMetrics | None = None
) -> None:
    """Print the metrics of each class. With `before`, each follows its value before training."""
    by_class = output.group_by_class()
    if not (by_class and output.class_metrics):
        return
    classes = list(by_class)
    screen.line()
    if len(classes) > MAX_CLASS_ROWS:
        key = find_main_key(output.class_metrics)
        with_samples = [index for index in classes if by_class[index].get("support", 1)]
        classes = sorted(with_samples, key=lambda index: by_class[index][key] or 0)[:MAX_CLASS_ROWS]
        title = get_metric_definition(key).title
        screen.line(f"The {len(classes)} classes with the lowest {title}; --report has all.")
    earlier = before.group_by_class() if before else {}
    if earlier:
        screen.line("By class, before and after training:")
    rows = [
        (output.get_class_name(index), *_format_cells(by_class[index], earlier.get(index, {})))
        for index in classes
    ]
    titles = [capitalize_title(get_metric_definition(key).title) for key in output.class_metrics]
    screen.table(["Class", *(f">{title}" for title in titles)], rows)


def _format_cells(
    values: Mapping[str, float | None], earlier: Mapping[str, float | None]
) -> list[str]:
    cells = []
    for key, value in values.items():
        if earlier.get(key) is None or not get_metric_definition(key).is_score:
            cells.append(format_metric_value(key, value))
        else:
            cells.append(f"{earlier[key]:.1%} -> {value:6.1%}")
    return cells


def show_thresholds(screen: Screen, output: OutputMetrics) -> None:
    """Print what each score threshold keeps and gets right, and recommend one."""
    recommended = output.recommended_min_score
    if not output.thresholds or recommended is None:
        return
    # A classifier's answers are a share of its samples, but a detector has any number of boxes.
    total = output.thresholds[0].kept if output.confusion is not None else 0
    rows = []
    for row in output.thresholds:
        is_round = round(100 * row.min_score) % 10 == 0 or row.min_score > 0.9
        if (is_round and row.kept) or row.min_score == recommended:
            kept = f"{row.kept:,} ({row.kept / total:.0%})" if total else f"{row.kept:,}"
            ratios = row.precision, row.recall, row.f1, row.unknown_rejected
            rows.append((f"{row.min_score:.2f}", kept, *map(format_percent, ratios)))
    screen.heading(
        "By score threshold: precision is the share of the kept predictions that is right"
    )
    headers = [">Min score", ">Kept", ">Precision", ">Recall", ">F1", ">Unknown rejected"]
    screen.table(headers, rows)
    screen.line(f"Recommended, with the highest F1: --min-score {recommended:g}")
    if total and output.thresholds[0].unknown_rejected is None:
        screen.lines(["To also reject things of no class, add some in a class named 'unknown'."])
