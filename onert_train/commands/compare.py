"""The `compare` command."""

from pathlib import Path

from ..console.comparison_view import (
    describe_verdict,
    format_markdown,
    make_comparison_report,
    show_comparison_tables,
)
from ..console.progress_view import ProgressView
from ..console.report import write_report
from ..console.screen import Screen
from ..diagnostics.compare.compare import compare
from ..errors import FailedCheckError, SettingsError
from ..files import check_inputs_not_overwritten, write_file
from ..messages import Notifier
from ..settings import DEFAULT_MAX_DROP
from ..tasks.selection import make_context
from .arguments import (
    Options,
    check_output_paths,
    make_data,
    make_settings,
    open_model,
    require_data,
)
from .provenance import hash_files, hash_model


def run_compare(options: Options) -> None:
    """Show both models' metrics, write the requested files, and fail if the new one is worse."""
    require_data(options)
    screen = Screen()
    shown: set[str] = set()

    def note_once(text: str) -> None:
        if text not in shown:  # Most notes are the same for both models.
            shown.add(text)
            screen.note(text)

    data = make_data(options)
    min_score = options.get("min_score")
    names = options["old"], options["new"]
    contexts = []
    for name in names:
        model = open_model({**options, "model": name})
        settings = make_settings(model, options)
        notifier = Notifier(note_once)
        contexts.append(make_context(model.state, data, settings, notifier, "compare", min_score))
    old, new = contexts

    flags = {"output": "-o", "report": "--report"}
    outputs = [(flag, Path(options[name])) for name, flag in flags.items() if name in options]
    check_output_paths(outputs, {"model": options["new"]}, new.dataset)
    check_inputs_not_overwritten([path for _, path in outputs], [options["old"]])
    if Path(options.get("output", "")).suffix.lower() not in ("", ".md", ".markdown", ".txt"):
        raise SettingsError("-o writes Markdown, so name a .md file; --report writes JSON")
    with ProgressView(screen) as view:
        comparison = compare(old, new, view, options.get("max_drop", DEFAULT_MAX_DROP))

    show_comparison_tables(screen, comparison)
    if "output" in options:
        write_file(options["output"], [format_markdown(comparison, *names).encode()])
    if "report" in options:
        hashes = {
            "old": hash_model(options["old"]),
            "new": hash_model(options["new"]),
            "data": hash_files([*new.dataset.list_files(), *new.dataset.list_test_files()]),
        }
        write_report(Path(options["report"]), make_comparison_report(comparison, *names, hashes))
    for _, path in outputs:
        screen.line(f"Wrote {path}", "green")
    screen.repeat_warnings()
    if not comparison.passed:
        raise FailedCheckError(describe_verdict(comparison))
    screen.line(f"Passed: {describe_verdict(comparison)}.", "green")
