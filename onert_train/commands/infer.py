"""The `eval` and `predict` commands."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..console import predictions
from ..console.plots import check_plot, write_plot
from ..console.report import write_evaluation_report
from ..console.results_view import show_evaluation
from ..console.run_view import ProgressView
from ..console.screen import Screen
from ..data.given import Data, files_of, labels_of
from ..data.ports import assign, names_of
from ..files import check_writable, require_apart, require_distinct
from ..graph.ir import Graph, show
from ..model import state_of
from ..settings import flag
from ..training import evaluation
from .arguments import Options, make_data, make_settings, named_paths, open_model, require_data


def _check_paths(written: Sequence[tuple[str, Path]], options: Options, data: Data) -> None:
    require_distinct(written)
    for read in [options["model"]], files_of(data):
        require_apart([path for _, path in written], read)
    for _, path in written:
        check_writable(path)


def evaluate(options: Options) -> None:
    require_data(options)
    model, screen = open_model(options), Screen()
    settings, data = make_settings(model, options), make_data(options)
    _check_paths(
        [(flag(n), Path(options[n])) for n in ("report", "plot") if n in options], options, data
    )
    if "plot" in options:
        check_plot(Path(options["plot"]))
    with ProgressView(screen) as view:
        main, *rest = evaluation.evaluate(
            state_of(model), data, settings, view, options.get("top_k", 5)
        )
        held_out = next(iter(rest), None)
    show_evaluation(screen, "Data", main)
    if held_out:
        show_evaluation(screen, "Its validation part", held_out)
    if "report" in options:
        used = {
            name: getattr(settings, name)
            for name in ("batch_size", "loss_at", "loss_weight", "ignore_label")
        }
        used |= {
            "model": options["model"],
            "loss": "+".join(dict.fromkeys(o.loss_name for o in main.outputs)),
        }
        write_evaluation_report(Path(options["report"]), used, main, held_out)
    if "plot" in options:
        write_plot(Path(options["plot"]), None, held_out or main)


def _destinations(
    graph: Graph, outputs: Sequence[int], arguments: Sequence[str]
) -> list[tuple[Path, list[int]]]:
    """One name for several outputs holds them all, or is the first of a numbered row of files."""
    pairs = named_paths(arguments)
    if len(pairs) == 1 and pairs[0][0] is None:
        path = Path(pairs[0][1])
        if predictions.holds_several(path):
            return [(path, list(outputs))]
        return [
            (path.with_stem(f"{path.stem}.{i}") if i else path, [index])
            for i, index in enumerate(outputs)
        ]
    indices = assign(names_of(graph, outputs), [name for name, _ in pairs], "output")
    return [(Path(path), [index]) for (_, path), index in zip(pairs, indices, strict=True)]


def predict(options: Options) -> None:
    require_data(options)
    model, screen = open_model(options), Screen()
    settings, state, data = make_settings(model, options), state_of(model), make_data(options)
    outputs = state.outputs(settings.loss_at)
    files = _destinations(state.graph, outputs, options.get("outputs", ()))
    _check_paths([("-o", path) for path, _ in files], options, data)
    for path, _ in files:
        predictions.require_writable_form(path)
    with ProgressView(screen) as view:
        results = dict(zip(outputs, model.predict(data, settings, view), strict=True))
    names = {index: state.graph.names(index)[0] for index in outputs}
    is_unique = len(set(names.values())) == len(names)
    labels = labels_of(data)
    predicted = {
        i: predictions.Predicted(
            names[i] if is_unique else f"{i}_{names[i]}",
            results[i],
            labels or state.labels(i),
        )
        for i in outputs
    }
    for path, indices in files:
        predictions.write(path, [predicted[index] for index in indices])
        for index in indices:
            form = f"{results[index].dtype} {show(results[index].shape)}"
            screen.line(f"Wrote '{names[index]}' {form} to {path}", "green")
    for index in () if files else outputs:
        screen.heading(f"'{names[index]}' {show(results[index].shape)}; give -o FILE to keep it")
        screen.lines(
            np.array2string(
                results[index], precision=4, suppress_small=True, threshold=200
            ).splitlines()
        )
