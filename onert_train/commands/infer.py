"""The `eval` and `predict` commands."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..console.plots import check_plot, write_plot
from ..console.report import write_evaluation_report
from ..console.results_view import show_evaluation
from ..console.run_view import ProgressView
from ..console.screen import Screen
from ..data.ports import assign, names_of
from ..files import check_writable, replacing
from ..graph.ir import Graph, show
from ..model import state_of
from ..training import evaluation
from .arguments import Options, make_data, make_settings, named_paths, open_model, require_data


def evaluate(options: Options) -> None:
    require_data(options)
    model, screen = open_model(options), Screen()
    settings = make_settings(model, options)
    if "report" in options:
        check_writable(options["report"])
    if "plot" in options:
        check_plot(Path(options["plot"]))
    with ProgressView(screen) as view:
        main, *rest = evaluation.evaluate(
            state_of(model), make_data(options), settings, view, options.get("top_k", 5)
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
        write_plot(Path(options["plot"]), (), held_out or main)


def _destinations(
    graph: Graph, outputs: Sequence[int], arguments: Sequence[str]
) -> dict[Path, list[int]]:
    """One file for several outputs is an .npz, or else the first of a numbered row of files."""
    pairs = named_paths(arguments)
    if len(pairs) == 1 and pairs[0][0] is None:
        path = Path(pairs[0][1])
        if path.suffix.lower() == ".npz":
            return {path: list(outputs)}
        return {
            path.with_stem(f"{path.stem}.{i}") if i else path: [index]
            for i, index in enumerate(outputs)
        }
    indices = assign(names_of(graph, outputs), [name for name, _ in pairs], "output")
    return {Path(path): [index] for (_, path), index in zip(pairs, indices, strict=True)}


def predict(options: Options) -> None:
    require_data(options)
    model, screen = open_model(options), Screen()
    settings, graph = make_settings(model, options), state_of(model).graph
    outputs = state_of(model).outputs(settings.loss_at)
    files = _destinations(graph, outputs, options.get("outputs", ()))
    for path in files:
        check_writable(path)
    with ProgressView(screen) as view:
        results = dict(zip(outputs, model.predict(make_data(options), settings, view), strict=True))
    names = {index: graph.names(index)[0] for index in outputs}
    for path, indices in files.items():
        with replacing(path) as file:
            if path.suffix.lower() == ".npz":
                is_unique = len(set(names.values())) == len(names)
                members: dict[str, Any] = {
                    _member(names[i] if is_unique else f"{i}_{names[i]}"): results[i]
                    for i in indices
                }
                np.savez(file, **members)
            else:
                np.save(file, results[indices[0]])
        for index in indices:
            screen.line(
                f"Wrote '{names[index]}' {results[index].dtype} {show(results[index].shape)} to "
                f"{path}",
                "green",
            )
    for index in () if files else outputs:
        screen.heading(f"'{names[index]}' {show(results[index].shape)}; give -o FILE to keep it")
        screen.lines(
            np.array2string(
                results[index], precision=4, suppress_small=True, threshold=200
            ).splitlines()
        )


def _member(name: str) -> str:
    """A tensor's name must not become a path in the archive, or an argument of `savez`."""
    safe = re.sub(r"[^\w:.-]|\.\.", "_", name)
    return f"{safe}_" if safe in ("file", "allow_pickle") else safe
