"""Asks the registered tasks how to read a run's data, and which of them the run is for."""

from dataclasses import replace
from pathlib import Path

from ..analysis.model_info import ModelInfo
from ..data.base import DataKind, WindowHints
from ..data.dataset import Dataset
from ..data.inputs import resolve_dynamic_shape
from ..data.ports import make_port, squeeze_shape
from ..data.user_data import Data
from ..errors import DataError
from ..messages import SILENT, Notifier
from ..settings import DEFAULT_BATCH_SIZE, Settings
from ..state import ModelState
from .base import Purpose, Task, TaskContext
from .distillation.teacher import Teacher
from .distillation.wrapper import Distillation, find_labelled_dataset
from .generation import TextGenerator
from .registry import get_task, iterate_tasks

_SMOKE_BATCHES = 2


def load_dataset(
    model: ModelInfo, data: Data, settings: Settings, purpose: Purpose = "train"
) -> Dataset:
    """Load the data as the kind that the model suggests, since files can fit several formats."""
    if settings.task:
        get_task(settings.task)  # Refuses an unknown name.
    input_kind: DataKind = None
    if model.takes_tokens or data.has_tokenizer:
        input_kind = "text"
    elif model.could_take_audio or data.has_frontend:
        input_kind = "audio"
    for task in iterate_tasks():
        if kind := task.choose_data_kind(model, settings, input_kind):
            if purpose == "predict":
                kind = task.prediction_data_kind or kind
            return data.load(kind)
    return data.load(input_kind, _describe_windows(model, purpose))


def _describe_windows(model: ModelInfo, purpose: Purpose) -> WindowHints | None:
    """Return what a table of sensor readings must know of the model's first input."""
    state = model.state
    index = state.graph.inputs[0]
    if not state.graph.tensors[index].is_real:
        return None
    shape = resolve_dynamic_shape(
        make_port(state.graph, index, state.graph.tensors[index].shape, 1), None
    )
    columns = tuple(state.input_preprocessing(index).columns)
    hints = WindowHints(squeeze_shape(shape[1:] or shape), columns)
    if purpose == "timeline":
        return hints._replace(sample="file")
    return hints._replace(sample="recording") if purpose == "predict" else hints


def make_context(
    state: ModelState,
    data: Data,
    settings: Settings,
    notifier: Notifier = SILENT,
    purpose: Purpose = "train",
    min_score: float | None = None,
) -> TaskContext:
    """Return the context for a run of this model on this data. The data is read lazily."""
    model = ModelInfo(state)
    dataset = load_dataset(model, data, settings, purpose)
    return TaskContext(model, dataset, settings, notifier, purpose=purpose, min_score=min_score)


def count_synthetic_samples(context: TaskContext) -> int:
    """Return how many random samples a smoke run (one without data) draws, or else 0.

    Some model inputs only set the shapes of other tensors, such as the target size of a resize. A
    dataset that holds nothing but these has no samples to train on, so it also gets random ones.
    """
    dataset = context.dataset
    if dataset.target_names or dataset.input_count > len(context.state.report.shape_inputs):
        return 0
    return _SMOKE_BATCHES * (context.settings.batch_size or DEFAULT_BATCH_SIZE)


def select_task(context: TaskContext, teacher: Teacher | None = None) -> Task:
    """Return the first task that matches, wrapped in distillation if there is a teacher."""
    task = _find_matching_task(context)
    if teacher is None:
        return task
    if context.synthetic_samples:
        raise DataError("a teacher needs samples; give --data or --input. They need no labels")
    if specialized := task.distilled_by(teacher):
        return specialized
    labelled = find_labelled_dataset(context)
    if labelled and labelled is not context.dataset:
        task = _find_matching_task(replace(context, dataset=labelled))
    return Distillation(task, teacher)


def _find_matching_task(context: TaskContext) -> Task:
    return next(task for task in iterate_tasks() if task.matches(context))


def make_generator(state: ModelState, tokenizer: Path | None, settings: Settings) -> TextGenerator:
    """Return a text generator for a language model.

    The causal-LM task always tries to build one, and raises an error for any other kind of model.
    """
    model = ModelInfo(state)
    generators = (task.make_generator(model, tokenizer, settings) for task in iterate_tasks())
    return next(generator for generator in generators if generator)
