"""The `predict` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..console import gallery, prediction_files
from ..console.plots import check_plot_path, write_plot
from ..console.prediction_files import OutputArray
from ..console.predictions_view import show_array, show_predictions
from ..console.progress_view import ProgressView
from ..console.screen import Screen
from ..data.dataset import Dataset
from ..data.ports import get_tensor_names, match_columns_to_tensors
from ..graph.ir import Graph, format_shape
from ..inference.predict import predict
from ..messages import Notifier
from ..tasks.base import TaskContext
from ..tasks.prediction import Predictions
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
    context = make_context(state, data, settings, Notifier(screen.note))
    tensors = state.find_loss_tensors(settings.loss_at)
    files = _assign_output_files(state.graph, tensors, options.get("outputs", ()))
    plot_path = Path(options["plot"]) if "plot" in options else None
    _check_outputs(files, plot_path, options, context.dataset)

    # Masks are large. Unless an array file needs them all, keep only as many as a plot draws.
    writes_arrays = any(not prediction_files.is_text_file(file.path) for file in files)
    max_masks = None if writes_arrays else gallery.MAX_IMAGES
    with ProgressView(screen) as view:
        predictions = predict(context, view, options.get("min_score"), max_masks=max_masks)

    outputs = _name_outputs(context, tensors, predictions)
    is_decoded = predictions.format is not None  # Into classes, boxes or masks; else raw arrays.
    for path, file_tensors in files:
        prediction_files.write_predictions(path, [outputs[i] for i in file_tensors], predictions)
        if is_decoded and prediction_files.is_text_file(path):
            screen.line(f"Wrote {path}", "green")
            continue
        for index in file_tensors:
            values = outputs[index].values
            description = f"{values.dtype} {format_shape(values.shape)}"
            screen.line(f"Wrote '{state.graph.names(index)[0]}' {description} to {path}", "green")
    if not files and is_decoded:
        show_predictions(screen, predictions)
    if plot_path:
        write_plot(plot_path, None, None, predictions)
        screen.line(f"Wrote {plot_path}", "green")
    if not files and not is_decoded:
        for index in tensors:
            show_array(screen, state.graph.names(index)[0], outputs[index].values)


def _assign_output_files(
    graph: Graph, tensors: Sequence[int], arguments: Sequence[str]
) -> list[_OutputFile]:
    """Match the `-o [NAME=]FILE` arguments to the model's outputs.

    A single FILE gets all outputs if its format can hold several. Otherwise they are written to
    numbered files: `out.npy`, `out.1.npy` and so on.
    """
    named_paths = split_named_paths(arguments)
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


def _name_outputs(
    context: TaskContext, tensors: Sequence[int], predictions: Predictions
) -> dict[int, OutputArray]:
    """Return each output's array by tensor index, with a unique name and its class names."""
    state = context.state
    names = {index: state.graph.names(index)[0] for index in tensors}
    if len(set(names.values())) < len(names):
        names = {index: f"{index}_{name}" for index, name in names.items()}
    class_names = context.dataset.read_class_names()
    return {
        index: OutputArray(names[index], values, class_names or state.labels(index))
        for index, values in zip(tensors, predictions, strict=True)
    }
