"""Predictions for a few of a dataset's images, which `--plot` draws."""

from ..data.dataset import Dataset
from ..data.user_data import Data
from ..settings import Settings
from ..state import ModelState
from ..tasks.prediction import AnnotationReader, Predictions, spread_positions
from ..tasks.registry import iterate_tasks
from ..tasks.selection import make_context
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
    results = predict(make_context(state, data, settings), Observer(), max_samples=max_images)
    if results.answers and (read_annotations := _find_annotation_reader(split)):
        rows = spread_positions(len(images), max_images)
        results.answers = [
            [*predictions, *read_annotations(row)]
            for predictions, row in zip(results.answers, rows, strict=True)
        ]
    return results


def _find_annotation_reader(dataset: Dataset) -> AnnotationReader | None:
    readers = (task.make_annotation_reader(dataset) for task in iterate_tasks())
    return next(filter(None, readers), None)
