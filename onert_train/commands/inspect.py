"""The commands that inspect a model without training it: `dump` and `check`."""

from dataclasses import asdict

import click

from ..console import graph_dump, model_view
from ..console.screen import Screen
from ..diagnostics.gradient_check import check_gradients, require_agreement
from ..diagnostics.layer_errors import measure_layer_errors
from ..diagnostics.summary import ModelSummary, summarize_model
from ..errors import ModelError
from ..messages import Notifier
from ..settings import Settings, flag_for
from ..tasks.distillation.teacher import Teacher, open_teacher
from ..tasks.selection import make_context
from ..training.live_model import LiveModel
from ..transforms.freezing import LayerSelection
from ..transforms.trainable import require_parameters
from ..upstream.circle_plus import read_stored_info
from .arguments import Options, apply_num_classes, make_data, make_settings, open_model

# The options that change the model or what trains in it, which `check --teacher` refuses.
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


def _compare_with_float_model(
    model: LiveModel, teacher: Teacher, options: Options, settings: Settings, screen: Screen
) -> None:
    """Show each layer's quantization error against the float model that `--teacher` names."""
    for name in _MODEL_EDIT_OPTIONS:
        if options.get(name):
            raise click.UsageError(
                f"--teacher compares the files as they are, without {flag_for(name)}."
            )
    context = make_context(model.state, make_data(options), settings, Notifier(screen.note))
    model_view.show_layer_errors(screen, teacher.state.name, measure_layer_errors(context, teacher))
