"""Applies `--num-classes` and `--add-classes` to a detector."""

from ...circle.metadata_reader import default_class_names
from ...data.image.boxes import BoxColumn
from ...data.labels import find_class_names
from ...errors import DataError
from ...state import ModelState
from ...transforms import changes
from ..base import TaskContext
from ..outputs.class_names import count_classes
from ..outputs.head_size import append_class_names, choose_old_names, report_new_classes


def adapt_class_heads(context: TaskContext, boxes: BoxColumn) -> ModelState:
    """Return the detector with the class heads that the settings ask for."""
    settings = context.settings
    if not (settings.num_classes or settings.add_classes):
        return context.state
    if not len(boxes.boxes):
        raise DataError(f"{boxes.origin} has no box in these {len(boxes):,} images")
    if settings.add_classes:
        return _add_classes(context, boxes)
    count = settings.num_classes
    if count == "auto":
        names = context.dataset.read_class_names() or boxes.classes
        count = len(names) or count_classes(find_class_names(boxes.labels))
        noun = "class" if count == 1 else "classes"
        context.notifier.info(f"The new heads have {count} {noun}.")
    return changes.with_new_head(context.state, None, int(count or 0), settings.seed)


def _add_classes(context: TaskContext, boxes: BoxColumn) -> ModelState:
    state = context.state
    detector = context.model.detector
    assert detector is not None
    count = detector.num_classes
    user_names = context.dataset.read_class_names()
    old_names = user_names or state.labels(detector.class_output)[:count]
    if len(old_names) < count:
        old_names = choose_old_names(user_names, state, detector.class_output, count)
    data_names = find_class_names(boxes.labels)
    if (
        not user_names
        and not any(map(str.isdigit, data_names))
        and old_names == default_class_names(count)
    ):
        names = [*old_names, *data_names]  # No name in the data can be that of an old class.
    else:
        names = append_class_names(boxes.labels, old_names, count, len(data_names))
    if len(names) == count:
        context.notifier.info("The data has no class that the model lacks, so none is added.")
        return state
    report_new_classes(names, count, context.notifier)
    return changes.with_extended_head(state, None, names)
