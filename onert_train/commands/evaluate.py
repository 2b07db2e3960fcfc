"""The `eval` command."""

from pathlib import Path
from typing import Any

from ..console import gallery, prediction_files
from ..console.contact_sheet import make_mistakes_sheet, shows_mistakes
from ..console.plots import check_plot_path, write_plot
from ..console.predictions_view import show_mistakes
from ..console.progress_view import ProgressView
from ..console.report import make_evaluation_report, write_report
from ..console.results_view import show_evaluation
from ..console.screen import Screen
from ..data.dataset import Dataset
from ..inference.evaluate import evaluate
from ..inference.preview import predict_preview
from ..messages import Notifier
from ..settings import DEFAULT_BATCH_SIZE, Settings, flag_for
from ..tasks.metrics.results import Evaluation
from ..tasks.selection import make_context
from .arguments import (
    Options,
    check_output_paths,
    make_data,
    make_settings,
    open_model,
    require_data,
)
from .provenance import hash_inputs

_DEFAULT_TOP_K = 5
_TITLE_BY_SPLIT = {"data": "Data", "validation": "Validation set"}


def run_eval(options: Options) -> None:
    """Show the loss and metrics on the data, and on its validation split if it has one."""
    require_data(options)
    model = open_model(options)
    screen = Screen()
    settings = make_settings(model, options)
    notifier = Notifier(screen.note)
    data = make_data(options)
    min_score = options.get("min_score")
    context = make_context(model.state, data, settings, notifier, "evaluate", min_score)
    _check_outputs(options, context.dataset)
    top_k = options.get("top_k", _DEFAULT_TOP_K)
    with ProgressView(screen) as view:
        lists_mistakes = bool(options.keys() & {"mistakes", "plot"})
        evaluations = list(evaluate(context, view, top_k, lists_mistakes))
    by_split = dict(zip(_TITLE_BY_SPLIT, evaluations, strict=False))
    main = by_split["data"]
    validation = by_split.get("validation")

    mistakes_file = options.get("mistakes")  # Empty if `--mistakes` names no file.
    for split, evaluation in by_split.items():
        show_evaluation(screen, _TITLE_BY_SPLIT[split], evaluation)
        if "mistakes" in options and evaluation.mistakes is not None:
            show_mistakes(screen, evaluation.mistakes, is_saved=bool(mistakes_file))
    if mistakes_file:
        mistakes = {split: evaluation.mistakes or () for split, evaluation in by_split.items()}
        prediction_files.write_mistakes(Path(mistakes_file), mistakes)
    if "report" in options:
        reported = _collect_reported_settings(options["model"], settings, main)
        report = make_evaluation_report(reported | {"min_score": min_score}, main, validation)
        report["sha256"] = hash_inputs(options["model"], context.dataset)
        write_report(Path(options["report"]), report)
    if "plot" in options and not main.outputs:
        notifier.warn("false accepts are not plotted.")
    elif "plot" in options:
        preview = predict_preview(model.state, context.dataset, settings, gallery.MAX_IMAGES)
        shown = validation or main
        column = (context.dataset.validation or context.dataset).inputs[0].column
        sheets = []
        if preview is None and shows_mistakes(column, shown):
            sheets.append(make_mistakes_sheet(column, shown.mistakes or ()))
        path = Path(options["plot"])
        write_plot(path, notifier, evaluation=shown, predictions=preview, sheets=sheets)
    screen.repeat_warnings()


def _check_outputs(options: Options, dataset: Dataset) -> None:
    """Refuse unusable output paths before any work is done."""
    names = [name for name in ("report", "plot", "mistakes") if options.get(name)]
    check_output_paths([(flag_for(name), Path(options[name])) for name in names], options, dataset)
    if options.get("mistakes"):
        prediction_files.check_records_suffix(Path(options["mistakes"]), "--mistakes")
    if "plot" in options:
        check_plot_path(Path(options["plot"]))


def _collect_reported_settings(
    model_path: str, settings: Settings, evaluation: Evaluation
) -> dict[str, Any]:
    """Return the settings that affect an evaluation, for `--report`."""
    loss_names = dict.fromkeys(output.loss_name for output in evaluation.outputs)
    return {
        "batch_size": settings.batch_size or DEFAULT_BATCH_SIZE,
        "loss_at": settings.loss_at,
        "loss_weight": settings.loss_weight,
        "ignore_label": settings.ignore_label,
        "model": model_path,
        "loss": "+".join(loss_names),
    }
