"""The `predict` command."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..console import gallery, prediction_files
from ..console.formatting import format_count
from ..console.label_files import LABEL_WRITERS, LabelWriter
from ..console.plots import check_plot_path, write_plot
from ..console.prediction_files import OutputName, open_prediction_file
from ..console.predictions_view import PredictionsView
from ..console.progress_view import ProgressView
from ..console.screen import Screen
from ..data.dataset import Dataset
from ..data.image.column import ImageColumn
from ..data.ports import get_tensor_names, match_columns_to_tensors
from ..errors import SettingsError, WriteError
from ..graph.ir import Graph, format_shape
from ..inference.predict import iterate_predictions
from ..messages import Notifier
from ..tasks.base import Purpose, TaskContext
from ..tasks.prediction import PredictionBatch
from ..tasks.selection import make_context
from .arguments import (
    Options,
    check_output_paths,
    make_data,
    make_data_from_arguments,
    make_settings,
    open_model,
    require_data,
    split_named_paths,
)


class _OutputFile(NamedTuple):
    """A file to write, and the model outputs that go into it."""

    path: Path
    tensors: list[int]


def run_predict(options: Options) -> None:
    """Run the model on the samples. Write the predictions to the `-o` files, or else print them."""
    has_arguments = "samples" in options
    if not has_arguments:
        require_data(options)
    model = open_model(options)
    screen = Screen()
    settings = make_settings(model, options)
    state = model.state
    data = make_data_from_arguments(state, options) if has_arguments else make_data(options)
    notifier = Notifier(screen.note)
    if "timeline" in options and options.keys() & {"format", "plot"}:
        raise SettingsError("--timeline writes its events with -o, and not with --format or --plot")
    purpose: Purpose = "timeline" if "timeline" in options else "predict"
    context = make_context(state, data, settings, notifier, purpose, options.get("min_score"))
    context = replace(context, max_tokens=options.get("max_tokens"))
    tensors = state.find_loss_tensors(settings.loss_at)
    label_writer = _open_label_writer(options, context.dataset)
    files = []
    if not label_writer:
        files = _assign_output_files(state.graph, tensors, options.get("outputs", ()))
    plot_path = Path(options["plot"]) if "plot" in options else None
    _check_outputs(files, plot_path, options, context.dataset)

    outputs = _name_outputs(context, tensors)
    table = PredictionsView([state.graph.names(index)[0] for index in tensors])
    plotted = gallery.GallerySamples()
    with ProgressView(screen) as progress, ExitStack() as open_files:
        consumers = [plotted.add] if plot_path else []
        for file in files:
            names = [outputs[index] for index in file.tensors]
            writer = open_files.enter_context(open_prediction_file(file.path, names))
            consumers.append(writer.add)
        if not files:
            consumers.append((label_writer or table).add)
        for batch in iterate_predictions(context, progress):
            for consume in consumers:
                consume(batch)

    for file in files:
        _report_file(screen, file.path, [outputs[index] for index in file.tensors], batch)
    if label_writer:
        label_writer.finish()
        images = format_count(batch.total, "image")
        screen.line(f"Wrote {images} with labels to {options['outputs'][0]}", "green")
    elif not files:
        table.show(screen)
    if plot_path:
        write_plot(plot_path, notifier, predictions=plotted.collect())
        screen.line(f"Wrote {plot_path}", "green")
    screen.repeat_warnings()


def _open_label_writer(options: Options, dataset: Dataset) -> LabelWriter | None:
    """Return the writer for `--format`, if that is given."""
    if "format" not in options:
        return None
    folders = options.get("outputs", ())
    if len(folders) != 1:
        raise SettingsError("--format needs one folder to write to, as in -o labelled/")
    images = dataset.inputs[0].column if dataset.inputs else None
    if not isinstance(images, ImageColumn):
        raise SettingsError("--format needs image files")
    return LABEL_WRITERS[options["format"]](Path(folders[0]), images.paths)


def _report_file(
    screen: Screen, path: Path, outputs: Sequence[OutputName], last_batch: PredictionBatch
) -> None:
    """Say that a file was written and, unless it lists classes or boxes, which arrays it has."""
    if last_batch.predictions.format and prediction_files.is_text_file(path):
        screen.line(f"Wrote {path}", "green")
        return
    for output in outputs:
        array = last_batch.predictions[output.position]
        description = f"{array.dtype} {format_shape((last_batch.total, *array.shape[1:]))}"
        screen.line(f"Wrote '{output.name}' {description} to {path}", "green")


def _assign_output_files(
    graph: Graph, tensors: Sequence[int], arguments: Sequence[str]
) -> list[_OutputFile]:
    """Match the `-o [NAME=]FILE` arguments to the model's outputs.

    A single FILE gets all outputs if its format can hold several. Otherwise they are written to
    numbered files: `out.npy`, `out.1.npy` and so on.
    """
    named_paths = split_named_paths(arguments)
    for _, text in named_paths:
        if text.endswith(("/", os.sep)):
            raise WriteError(
                f"cannot write {text}: give a file such as {text}predictions.csv, or --format"
            )
    names = [name for name, _ in named_paths]
    paths = [Path(path) for _, path in named_paths]
    # `[None]` is a single FILE without a NAME.
    if names != [None]:
        matched = match_columns_to_tensors(get_tensor_names(graph, tensors), names, "output")
        return [_OutputFile(path, [index]) for path, index in zip(paths, matched, strict=True)]
    path = paths[0]
    if prediction_files.can_hold_several_outputs(path):
        return [_OutputFile(path, list(tensors))]
    return [
        _OutputFile(path.with_stem(f"{path.stem}.{position}") if position else path, [index])
        for position, index in enumerate(tensors)
    ]


def _check_outputs(
    files: Sequence[_OutputFile], plot_path: Path | None, options: Options, dataset: Dataset
) -> None:
    """Refuse unusable output paths before any work is done."""
    outputs = [("-o", file.path) for file in files]
    if plot_path:
        outputs.append(("--plot", plot_path))
    check_output_paths(outputs, options, dataset)
    if plot_path:
        check_plot_path(plot_path)
    for file in files:
        prediction_files.check_predictions_suffix(file.path)


def _name_outputs(context: TaskContext, tensors: Sequence[int]) -> dict[int, OutputName]:
    """Return a unique name for each output, and its class names, by tensor index."""
    state = context.state
    names = {index: state.graph.names(index)[0] for index in tensors}
    if len(set(names.values())) < len(names):
        names = {index: f"{index}_{name}" for index, name in names.items()}
    class_names = context.dataset.read_class_names()
    return {
        index: OutputName(position, names[index], class_names or state.labels(index))
        for position, index in enumerate(tensors)
    }
