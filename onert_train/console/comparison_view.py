"""Presents the result of `compare`: on the screen, as Markdown, and as a report."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

from ..diagnostics.compare.results import ChangedSample, Comparison, MetricChange
from ..machine import format_size
from .class_metrics import MAX_CLASS_ROWS
from .formatting import capitalize_title, format_count, format_number, format_percent
from .predictions_view import shorten
from .report import Report, make_report
from .screen import Screen, escape_controls

_MAX_SAMPLES = 10  # Of the worse ones, and of the better ones.
_MAX_NAMED_FAILURES = 5
_CORRECT = "(correct)"
# Markdown gives a meaning to punctuation, and GitHub also to @name, #1 and :name:.
_PUNCTUATION = re.compile(r"[\\`*_{}\[\]<>()#+!|~&$@:]")
_CHANGE_HEADERS = (">Old", ">New", ">Change", ">95% interval", "")


class _Table(NamedTuple):
    title: str
    headers: Sequence[str]  # One that starts with ">" right-aligns its column.
    rows: Sequence[Sequence[str]]


def describe_verdict(comparison: Comparison) -> str:
    """Return a sentence that names what has fallen too far, or says that nothing has."""
    limit = f"--max-drop {comparison.max_drop:g}"
    if comparison.passed:
        return f"neither the main metric nor any class is worse by more than {limit}"
    failures = sorted(comparison.failures, key=lambda c: (c.class_name is not None, -abs(c.change)))
    phrases = [
        f"{change.title}{f' of {change.class_name!r}' if change.class_name else ''} from "
        f"{_format_value(change, change.old)} to {_format_value(change, change.new)}"
        for change in failures[:_MAX_NAMED_FAILURES]
    ]
    if len(failures) > len(phrases):
        phrases.append(f"and {len(failures) - len(phrases):,} more")
    return f"the new model is worse by more than {limit}: {', '.join(phrases)}"


def show_comparison_tables(screen: Screen, comparison: Comparison) -> None:
    for table in _make_tables(comparison):
        screen.heading(table.title)
        screen.table(table.headers, table.rows)
    screen.line()


def format_markdown(comparison: Comparison, old_name: str, new_name: str) -> str:
    """Return the comparison as Markdown for a pull request."""
    lines = [
        f"## {'Passed' if comparison.passed else 'Failed'}: "
        f"{_escape(new_name)} against {_escape(old_name)}",
        "",
        f"{_escape(capitalize_title(describe_verdict(comparison)))}.",
    ]
    for title, headers, rows in _make_tables(comparison):
        columns = [i for i in range(len(headers)) if any(row[i] for row in rows)]
        titles = [headers[i].removeprefix(">") for i in columns]
        rule = ["--:" if headers[i].startswith(">") else "---" for i in columns]
        cells = [[_escape(row[i]) for i in columns] for row in rows]
        lines += ["", f"### {_escape(title)}", ""]
        lines += [f"| {' | '.join(row)} |" for row in (titles, rule, *cells)]
    return "\n".join(lines) + "\n"


def make_comparison_report(
    comparison: Comparison, old_name: str, new_name: str, hashes: Mapping[str, str | None]
) -> Report:
    return make_report(
        old=old_name, new=new_name, sha256=hashes, passed=comparison.passed, **asdict(comparison)
    )


def _escape(text: str) -> str:
    escaped = _PUNCTUATION.sub(lambda match: f"\\{match[0]}", escape_controls(text))
    return escaped.replace("@", "@\N{ZERO WIDTH SPACE}")  # GitHub would notify a user.


def _make_tables(comparison: Comparison) -> list[_Table]:
    has_several_outputs = len({change.output for change in comparison.metrics}) > 1

    def make_row(name: str, change: MetricChange) -> list[str]:
        return [change.output if has_several_outputs else "", name, *_format_change(change)]

    rows = [make_row(capitalize_title(change.title), change) for change in comparison.metrics]
    sizes = comparison.old_size, comparison.new_size
    rows.append(
        ["", "File size", *map(format_size, sizes), f"{sizes[1] / sizes[0] - 1:+.1%}", "", ""]
    )
    title = f"On {format_count(comparison.samples, 'sample')}"
    tables = [_Table(title, ["Output", "Metric", *_CHANGE_HEADERS], rows)]

    classes = sorted(comparison.classes, key=lambda change: change.change)
    if classes:
        title = f"{capitalize_title(classes[0].title)} by class, the largest drop first"
        if len(classes) > MAX_CLASS_ROWS:
            title += f": {MAX_CLASS_ROWS} of {len(classes):,}"
        rows = [make_row(str(change.class_name), change) for change in classes[:MAX_CLASS_ROWS]]
        for row, change in zip(rows, classes, strict=False):
            row.insert(2, f"{change.samples:,}" if change.samples else "")
        tables.append(_Table(title, ["Output", "Class", ">Samples", *_CHANGE_HEADERS], rows))
    for word, is_worse in ("worse", True), ("better", False):
        if samples := [sample for sample in comparison.changed if sample.is_worse == is_worse]:
            tables.append(_make_sample_table(f"Samples that got {word}", samples))
    return tables


def _make_sample_table(title: str, samples: Sequence[ChangedSample]) -> _Table:
    shown = samples[:_MAX_SAMPLES]
    count = f"{len(shown)} of {len(samples):,}" if len(shown) < len(samples) else len(samples)
    rows = []
    for sample in shown:
        cells = sample.text or "", sample.expected, sample.old or _CORRECT, sample.new or _CORRECT
        rows.append([sample.sample, *map(shorten, cells)])
    return _Table(f"{title}: {count}", ["Sample", "Text", "Expected", "Old", "New"], rows)


def _format_change(change: MetricChange) -> list[str]:
    """Return the cells below `_CHANGE_HEADERS`. A score changes in points, an error in percent."""
    unit = "" if change.is_score else "%"
    low, high = change.interval
    return [
        _format_value(change, change.old),
        _format_value(change, change.new),
        f"{change.change:+.2f}{unit}",
        f"{low:+.1f}{unit} to {high:+.1f}{unit}",
        "FAILED" if change.has_failed else "",
    ]


def _format_value(change: MetricChange, value: float) -> str:
    return format_percent(value) if change.is_score else format_number(value)
