"""The `audit` command."""

from pathlib import Path

from ..console.audit_view import make_contact_sheets, show_audit
from ..console.plots import check_plot_path, write_plot
from ..console.prediction_files import check_records_suffix, write_records
from ..console.progress_view import ProgressView
from ..console.screen import Screen
from ..diagnostics.audit.audit import audit
from ..errors import SettingsError
from ..messages import Notifier
from ..tasks.selection import make_context
from .arguments import (
    Options,
    check_output_paths,
    make_data,
    make_settings,
    open_model,
    require_data,
)

_FIELDS = ("sample", "problem", "other", "score")


def run_audit(options: Options) -> None:
    """Show the data's class counts and findings, and write the requested files."""
    require_data(options)
    model = open_model(options)
    screen = Screen()
    notifier = Notifier(screen.note)
    context = make_context(model.state, make_data(options), make_settings(model, options), notifier)
    flags = {"output": "-o", "plot": "--plot"}
    outputs = {flag: Path(options[name]) for name, flag in flags.items() if name in options}
    check_output_paths(list(outputs.items()), options, context.dataset)
    if "-o" in outputs:
        check_records_suffix(outputs["-o"], "audit")
    for path in outputs.values():
        if "data" in options and Path(options["data"]).resolve() in path.resolve().parents:
            raise SettingsError(f"{path} would later be read as data; write it to another folder")
    if "--plot" in outputs:
        check_plot_path(outputs["--plot"])
    with ProgressView(screen) as view:
        result = audit(context, view)

    show_audit(screen, result, is_saved="-o" in outputs)
    if "-o" in outputs:
        records = [{name: getattr(f, name) for name in _FIELDS} for f in result.findings]
        write_records(outputs["-o"], "findings", _FIELDS, records)
    if "--plot" in outputs:
        write_plot(outputs["--plot"], notifier, sheets=make_contact_sheets(result))
    for path in outputs.values():
        screen.line(f"Wrote {path}", "green")
    screen.repeat_warnings()
