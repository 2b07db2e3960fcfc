"""The `dump` and `check` commands."""

from dataclasses import asdict

import click

from ..console import listing, model_view
from ..console.screen import Screen
from ..errors import ModelError
from ..model import Model
from ..training.check import TOLERANCE, check_gradients
from ..training.overview import Overview, make_overview
from ..training.preparation import require_parameters
from ..upstream.circle_plus import stored_info
from .arguments import Options, edit_model, make_data, make_settings, open_model


def _overview(model: Model, options: Options) -> Overview:
    settings = make_settings(model, options)
    edit_model(model, options, settings)
    return make_overview(model._network, make_data(options), settings)


def dump(options: Options) -> None:
    model, screen = open_model(options), Screen()
    form, backward = options.get("format", "text"), bool(options.get("backward"))
    info = stored_info(model._network)
    stored = asdict(info) if info else None
    if form == "text" and not backward:
        screen.lines(listing.graph_lines(model._network.graph()))
    else:
        overview = _overview(model, options)
        if backward and overview.problem:
            raise ModelError(overview.problem)
        if form == "json":
            click.echo(listing.as_json(overview, stored, backward))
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
    overview = _overview(model, options)
    model_view.show_summary(screen, overview)
    model_view.show_constants(screen, overview, only_special=True)
    if overview.blockers:
        screen.heading("Operators that block")
        screen.lines(overview.blockers)
    if overview.problem or not overview.task:
        raise ModelError(overview.problem)
    require_parameters(overview.prepared, overview.name, overview.settings)
    comparisons = check_gradients(overview.task, overview.prepared, overview.settings)
    model_view.show_gradient_check(screen, overview, comparisons)
    if not all(comparison.error < TOLERANCE for comparison in comparisons):
        raise ModelError(
            f"{overview.name}: the gradients do not match finite differences, or are not finite"
        )
