"""The commands that inspect a model without training it: `dump` and `check`."""

from dataclasses import asdict

import click

from ..analysis.costs import Costs
from ..console import graph_dump, model_view
from ..console.costs_view import show_target_report
from ..console.screen import Screen
from ..diagnostics.gradient_check import check_gradients, require_agreement
from ..diagnostics.layer_errors import measure_layer_errors
from ..diagnostics.summary import ModelSummary, summarize_model
from ..diagnostics.targets.check import check_target
from ..errors import BudgetError, FailedCheckError, ModelError, SettingsError
from ..messages import Notifier
from ..settings import Settings, flag_for
from ..tasks.distillation.teacher import Teacher, open_teacher
from ..tasks.selection import make_context
from ..training.compression.budgets import list_missed_budgets
from ..training.live_model import LiveModel
from ..transforms.freezing import LayerSelection
from ..transforms.trainable import require_parameters
from ..upstream.circle_plus import read_stored_info
from .arguments import Options, apply_num_classes, make_data, make_settings, open_model

# The options that change the model or what trains in it, which some checks refuse.
_MODEL_EDIT_OPTIONS = ("num_classes", *LayerSelection._fields)


def _summarize(model: LiveModel, options: Options, settings: Settings) -> ModelSummary:
    """Plan a training run with these options, and describe the model as it would train."""
    settings = apply_num_classes(model, settings)
    return summarize_model(model.state, make_data(options), settings)


def run_dump(options: Options) -> None:
    """Print the model's graph in the format of `--format`."""
    model = open_model(options)
    screen = Screen()
    output_format = options.get("format", "text")
    with_backward = bool(options.get("backward"))
    stored_info = read_stored_info(model.state)
    circle_plus = asdict(stored_info) if stored_info else None
    if output_format == "text" and not with_backward:
        screen.lines(graph_dump.format_subgraphs(model.state.file.subgraphs))
    else:
        summary = _summarize(model, options, make_settings(model, options))
        if with_backward and summary.plan_error:
            raise ModelError(summary.plan_error)
        if output_format == "json":
            screen.verbatim(graph_dump.format_json(summary, circle_plus, with_backward))
            return
        if output_format == "dot":
            screen.lines(graph_dump.format_dot(summary, with_backward))
            return
        if output_format == "table":
            model_view.show_summary(screen, summary)
            model_view.show_operators(screen, summary)
            model_view.show_constants(screen, summary)
        if with_backward:
            screen.lines(graph_dump.format_with_backward(summary))
    if circle_plus:
        model_view.show_circle_plus_settings(screen, circle_plus)


def run_check(options: Options) -> None:
    """Show what would train and verify its gradients, or with `--teacher` compare two models."""
    model = open_model(options)
    screen = Screen()
    settings = make_settings(model, options)
    if "runtime" in options:
        _check_in_runtime(model, options, settings, screen)
        return
    if settings.max_size or settings.max_arena:
        raise click.UsageError("Here --max-size and --max-arena go with --target.")
    if teacher := open_teacher(model.state, settings):
        _compare_with_float_model(model, teacher, options, settings, screen)
        return
    summary = _summarize(model, options, settings)
    model_view.show_summary(screen, summary)
    model_view.show_constants(screen, summary, only_special=True)
    # The error below names some of the unsupported operators already.
    other_blockers = [
        line for line in summary.unsupported if line not in (summary.plan_error or "")
    ]
    if other_blockers:
        screen.heading("Unsupported operators")
        screen.lines(other_blockers)
    setup = summary.setup
    if summary.plan_error or not setup:
        raise ModelError(summary.plan_error)
    require_parameters(setup.trainable, summary.name, settings.train_bias_only)
    comparisons = check_gradients(setup, settings)
    model_view.show_gradient_check(screen, summary, comparisons)
    require_agreement(setup, comparisons)


def _require_no_edits(options: Options, flag: str) -> None:
    for name in _MODEL_EDIT_OPTIONS:
        if options.get(name):
            raise click.UsageError(
                f"{flag} checks the files as they are, without {flag_for(name)}."
            )


def _check_in_runtime(
    model: LiveModel, options: Options, settings: Settings, screen: Screen
) -> None:
    """Show the model's costs in the runtime that `--target` names, and fail if it does not fit."""
    _require_no_edits(options, "--target")
    if settings.teacher:
        raise click.UsageError("--target and --teacher exclude each other.")
    context = make_context(model.state, make_data(options), settings, Notifier(screen.note))
    report = check_target(context, options["runtime"], has_data="data" in options)
    show_target_report(screen, report)
    screen.repeat_warnings()
    if report.unsupported:
        raise FailedCheckError(f"{model.state.name} does not run on {report.target}")
    if settings.max_arena and report.arena is None:
        raise SettingsError(
            f"{report.target} gives no arena for {model.state.name}; check --max-arena with "
            "--target tflite-micro"
        )
    costs = Costs(size=report.size, macs=report.macs, arena=report.arena or 0)
    if missed := list_missed_budgets(costs, settings):
        raise BudgetError(f"{model.state.name} has {' and '.join(missed)}")


def _compare_with_float_model(
    model: LiveModel, teacher: Teacher, options: Options, settings: Settings, screen: Screen
) -> None:
    """Show each layer's quantization error against the float model that `--teacher` names."""
    _require_no_edits(options, "--teacher")
    context = make_context(model.state, make_data(options), settings, Notifier(screen.note))
    model_view.show_layer_errors(screen, teacher.state.name, measure_layer_errors(context, teacher))
