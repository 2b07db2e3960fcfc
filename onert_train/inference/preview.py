"""The predictions and mistakes on a dataset's images that `--plot` draws."""

from collections.abc import Sequence
from dataclasses import replace

from ..data.dataset import Dataset
from ..data.sampler import Sampler
from ..data.user_data import Data
from ..runtime.executable import Executable
from ..settings import Settings
from ..state import ModelState
from ..tasks.bound_task import BoundTask
from ..tasks.metrics.results import Mistake
from ..tasks.prediction import AnnotationReader, Predictions, spread_positions
from ..tasks.registry import iterate_tasks
from ..tasks.selection import make_context
from ..training.config import Hardware
from ..training.measurement import measure
from ..training.results import Observer
from .predict import predict


def predict_preview(
    state: ModelState, dataset: Dataset, settings: Settings, max_images: int
) -> Predictions | None:
    """Return predictions and true annotations, from the validation split if there is one.

    The result is None if no task draws this kind of dataset.
    """
    if not _find_annotation_reader(dataset):
        return None
    split = dataset.validation_for(settings) or dataset
    images, options = split.inputs[0].column, dataset.options
    data = Data(images, input_mean=options.mean, input_std=options.std, labels=options.labels)
    context = make_context(state, data, settings, purpose="predict")
    results = predict(context, Observer(), max_samples=max_images)
    if results.answers and (read_annotations := _find_annotation_reader(split)):
        rows = spread_positions(len(images), max_images)
        results.answers = [
            [*predictions, *read_annotations(row)]
            for predictions, row in zip(results.answers, rows, strict=True)
        ]
    return results


def find_mistakes(
    state: ModelState, task: BoundTask, sampler: Sampler, settings: Settings
) -> Sequence[Mistake]:
    """Return a trained model's mistakes on samples of the run that trained it."""
    hardware = Hardware.from_settings(replace(settings, distributed=False))
    limits = hardware.make_limits(settings.batch_size)
    executable = Executable(state.graph, task.ports, sampler, limits)
    scoring = task.make_scoring(analyze_errors=True)
    return (
        measure(executable, scoring, sampler, hardware.cluster, list_mistakes=True).mistakes or ()
    )


def _find_annotation_reader(dataset: Dataset) -> AnnotationReader | None:
    readers = (task.make_annotation_reader(dataset) for task in iterate_tasks())
    return next(filter(None, readers), None)
