"""The `dump` and `check` commands."""

from dataclasses import asdict

import click

from ..console import listing, model_view
from ..console.screen import Screen
from ..edits.selection import Choice
from ..edits.trainable import require_parameters
from ..errors import ModelError
from ..model import Model, state_of
from ..settings import Settings, flag
from ..tasks.teaching.teacher import open_teacher
from ..training.check import check_gradients, require_agreement
from ..training.departures import departures
from ..training.overview import Overview, make_overview
from ..upstream.circle_plus import stored_info
from .arguments import Options, make_data, make_settings, open_model, with_head_replaced

_EDITS = ("dequantize", "num_classes", "add_classes", *Choice._fields)


def _overview(model: Model, options: Options, settings: Settings) -> Overview:
    if options.get("dequantize"):
        model.dequantize()
    settings = with_head_replaced(model, settings)
    return make_overview(state_of(model), make_data(options), settings)


def dump(options: Options) -> None:
    model, screen = open_model(options), Screen()
    form, backward = options.get("format", "text"), bool(options.get("backward"))
    info = stored_info(state_of(model))
    stored = asdict(info) if info else None
    if form == "text" and not backward:
        screen.lines(listing.file_lines(state_of(model).file.subgraphs))
    else:
        overview = _overview(model, options, make_settings(model, options))
        if backward and overview.obstacle:
            raise ModelError(overview.obstacle)
        if form == "json":
            screen.verbatim(listing.as_json(overview, stored, backward))
            return
        if form == "dot":
            screen.lines(listing.as_dot(overview, backward))
            return
        if form == "table":
            model_view.show_summary(screen, overview)
            model_view.show_operators(screen, overview)
            model_view.show_constants(screen, overview)
        if backward:
            screen.lines(listing.backward_lines(overview))
    if stored:
        screen.lines(model_view.circle_plus_lines(stored))


def check(options: Options) -> None:
    model, screen = open_model(options), Screen()
    settings = make_settings(model, options)
    if teacher := open_teacher(state_of(model), settings):
        for name in (name for name in _EDITS if options.get(name)):
            raise click.UsageError(
                f"--teacher compares the files as they are, without {flag(name)}."
            )
        found = departures(state_of(model), teacher, make_data(options), settings, screen.note)
        model_view.show_departures(screen, teacher.state.name, found)
        return
    overview = _overview(model, options, settings)
    model_view.show_summary(screen, overview)
    model_view.show_constants(screen, overview, only_special=True)
    unnamed = [line for line in overview.blockers if line not in (overview.obstacle or "")]
    if unnamed:
        screen.heading("Operators that block")
        screen.lines(unnamed)
    if overview.obstacle or not (problem := overview.problem):
        raise ModelError(overview.obstacle)
    require_parameters(problem.trainable, overview.name, settings.train_bias_only)
    comparisons = check_gradients(problem, settings)
    model_view.show_gradient_check(screen, overview, comparisons)
    require_agreement(problem, comparisons)
