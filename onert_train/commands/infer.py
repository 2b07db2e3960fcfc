"""The `eval` and `predict` commands."""

from collections.abc import Sequence
from pathlib import Path

from ..console import gallery, predictions
from ..console.answers_view import show_answers, show_array, show_mistakes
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
from ..tasks.expecting import read_for
from ..training import evaluation, prediction
from .arguments import (
    Options,
    loose_samples,
    make_data,
    make_settings,
    named_paths,
    open_model,
    require_data,
    side_files,
)


def _check_paths(written: Sequence[tuple[str, Path]], options: Options, data: Data) -> None:
    require_distinct(written)
    for read in [options["model"], *side_files(options).values()], files_of(data):
        require_apart([path for _, path in written], read)
    for _, path in written:
        check_writable(path)


def evaluate(options: Options) -> None:
    require_data(options)
    model, screen = open_model(options), Screen()
    settings, data = make_settings(model, options), make_data(options)
    read_for(state_of(model), data, settings)
    _check_paths(
        [(flag(n), Path(options[n])) for n in ("report", "plot", "mistakes") if options.get(n)],
        options,
        data,
    )
    if mistakes_file := options.get("mistakes"):
        predictions.require_table(Path(mistakes_file))
    if "plot" in options:
        check_plot(Path(options["plot"]))
    with ProgressView(screen) as view:
        main, *rest = evaluation.evaluate(
            state_of(model), data, settings, view, options.get("top_k", 5), "mistakes" in options
        )
        held_out = next(iter(rest), None)
    for title, figures in zip(("Data", "Its validation part"), (main, *rest), strict=False):
        show_evaluation(screen, title, figures)
        if figures.mistakes is not None:
            show_mistakes(screen, figures.mistakes, bool(mistakes_file))
    if mistakes_file:
        parts = zip(("data", "validation"), (main, *rest), strict=False)
        predictions.write_mistakes(Path(mistakes_file), {n: own.mistakes or () for n, own in parts})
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
        shown = prediction.sample_pictures(state_of(model), data, settings, gallery.MOST)
        write_plot(Path(options["plot"]), None, held_out or main, shown)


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
    if "samples" not in options:
        require_data(options)
    model, screen = open_model(options), Screen()
    settings, state = make_settings(model, options), state_of(model)
    data = loose_samples(state, options) if "samples" in options else make_data(options)
    read_for(state, data, settings)
    outputs = state.outputs(settings.loss_at)
    files = _destinations(state.graph, outputs, options.get("outputs", ()))
    plots = [Path(options["plot"])] if "plot" in options else []
    _check_paths(
        [*(("-o", path) for path, _ in files), *(("--plot", p) for p in plots)], options, data
    )
    for path in plots:
        check_plot(path)
    for path, _ in files:
        predictions.require_writable_form(path)
    with ProgressView(screen) as view:
        keeps_arrays = any(not predictions.is_text(path) for path, _ in files)
        masks = None if keeps_arrays else gallery.MOST
        said = prediction.predict(
            state, data, settings, view, options.get("min_score"), masks=masks
        )
    results = dict(zip(outputs, said, strict=True))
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
        predictions.write(path, predictions.Results([predicted[i] for i in indices], said))
        if said.job and predictions.is_text(path):
            screen.line(f"Wrote {path}", "green")
            continue
        for index in indices:
            form = f"{results[index].dtype} {show(results[index].shape)}"
            screen.line(f"Wrote '{names[index]}' {form} to {path}", "green")
    if said.job and not files:
        show_answers(screen, said)
    for path in plots:
        write_plot(path, None, None, said)
        screen.line(f"Wrote {path}", "green")
    for index in () if files or said.job else outputs:
        show_array(screen, names[index], results[index])
