"""Prints and draws the result of `audit`."""

from collections.abc import Sequence
from typing import get_args

from ..diagnostics.audit.results import Audit, Finding, Problem
from .class_metrics import MAX_CLASS_ROWS
from .contact_sheet import COLUMNS, ContactSheet, Tile
from .predictions_view import shorten
from .screen import Screen

_MAX_SHOWN = 10  # Of each problem.
_MAX_TILES = 3 * COLUMNS
_TITLES = {
    "leak": "Leaks, which are held-out copies of a sample in another split",
    "duplicate": "Duplicates and near-duplicates within a split",
    "label": "Likely wrong labels",
}


def show_audit(screen: Screen, audit: Audit, is_saved: bool) -> None:
    """Print the class counts and the worst findings. `is_saved` says that a file gets them all."""
    _show_counts(screen, audit)
    is_complete = True
    for problem, title in _TITLES.items():
        if problem == "leak" and len(audit.samples) == 1:
            continue
        findings = [finding for finding in audit.findings if finding.problem == problem]
        is_complete = is_complete and len(findings) <= _MAX_SHOWN
        screen.heading(f"{title}: {len(findings):,}")
        rows = [
            (f.sample, shorten(f.text or ""), f.label or "", f.other, f"{f.score:.3f}")
            for f in findings[:_MAX_SHOWN]
        ]
        other = "Looks like" if problem == "label" else "Copy of"
        screen.table(["Sample", "Text", "Label", other, ">Score"], rows)
    screen.line()
    if not (is_complete or is_saved):
        screen.line("These are the worst findings; -o FILE keeps all.")


def _show_counts(screen: Screen, audit: Audit) -> None:
    counts = audit.class_counts.values()
    names = list(dict.fromkeys(name for by_class in counts for name in by_class))
    screen.line()
    if len(names) > MAX_CLASS_ROWS:
        names.sort(key=lambda name: sum(by_class.get(name, 0) for by_class in counts))
        screen.line(f"The smallest and the largest of {len(names):,} classes:")
        names = names[: MAX_CLASS_ROWS // 2] + names[-MAX_CLASS_ROWS // 2 :]
    rows = [(name, *(f"{by_class.get(name, 0):,}" for by_class in counts)) for name in names]
    rows.append(("All samples", *(f"{count:,}" for count in audit.samples.values())))
    screen.table(["Class", *(f">{split.capitalize()}" for split in audit.samples)], rows)


def make_contact_sheets(audit: Audit) -> list[ContactSheet]:
    """Return a sheet for each problem, with its worst findings. A copy is beside its original."""
    sheets = []
    for problem in get_args(Problem):
        findings = [finding for finding in audit.findings if finding.problem == problem]
        tiles = [tile for finding in findings[:_MAX_TILES] for tile in _make_tiles(finding)]
        sheets.append(ContactSheet(f"{_TITLES[problem]}: {len(findings):,}", tiles[:_MAX_TILES]))
    return sheets


def _make_tiles(finding: Finding) -> Sequence[Tile]:
    if finding.problem == "label":
        label = finding.label or "nothing"
        caption = f"label: {label}\nlooks like: {finding.other} ({finding.score:.2f})"
        return [Tile(*finding.sources[0], caption)]
    sample, original = finding.sources
    return [Tile(*original, "original"), Tile(*sample, f"copy ({finding.score:.2f})")]
