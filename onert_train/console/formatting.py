"""Formats numbers and metrics as text."""

from collections.abc import Mapping

from ..tasks.metrics.definitions import ACCURACY, get_metric_definition


def format_number(value: float | None) -> str:
    """Return a loss or score with four decimals, or in scientific notation if it is extreme."""
    if value is None:
        return ""
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


def format_percent(value: float | None) -> str:
    return "" if value is None else f"{value:.2%}"


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 step" or "1,200 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def capitalize_title(title: str) -> str:
    """Return a metric's title with a capital first letter, except for "mAP"."""
    return title if title.startswith("mA") else title[0].upper() + title[1:]


def format_metric_value(key: str, value: float | None) -> str:
    """Return a score such as the accuracy as a percentage, and any other metric as a number."""
    definition = get_metric_definition(key)
    if definition.is_count:
        return "" if value is None else f"{value:,.0f}"
    return format_percent(value) if definition.is_score else format_number(value)


def format_metrics(accuracy: float | None, metrics: Mapping[str, float] | None) -> list[str]:
    """Return a phrase for each metric, such as "accuracy 91.20%"."""
    main: dict[str, float] = {}
    secondary: dict[str, float] = {}
    for key, value in (metrics or {}).items():
        group = secondary if get_metric_definition(key).is_secondary else main
        group[key] = value
    if accuracy is not None:
        main[ACCURACY] = accuracy
    return [
        f"{get_metric_definition(key).title} {format_metric_value(key, value)}"
        for key, value in (main | secondary).items()
    ]
