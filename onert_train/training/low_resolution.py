"""`--low-res-epochs`: the model at a smaller input size, for the first epochs of a run.

This is progressive resizing: Tan and Le 2021, "EfficientNetV2: Smaller Models and Faster Training".
The smaller model has the same tensor indices, so it reads and trains the same weights.
"""

from dataclasses import replace

from ..compiler.graph_check import check_graph
from ..errors import DataError, ModelError, SettingsError
from ..messages import SILENT
from ..tasks.base import TaskContext
from ..tasks.selection import select_task
from ..transforms.structure.input_size import get_input_size, resize_graph
from .setup import TrainingSetup

_SIDE_REDUCTION = 0.3  # This halves the work.
_SIDE_STEP = 32  # The usual stride of a backbone, so that its feature maps still line up.


def make_low_resolution_setup(context: TaskContext, setup: TrainingSetup) -> TrainingSetup:
    """Return the setup with smaller images. Raise a `SettingsError` if the run cannot have them."""
    size = get_input_size(setup.state)
    has_images = all(feed.is_augmented for feed in setup.training.inputs)
    if size is None or not has_images:
        raise SettingsError("--low-res-epochs needs a folder of images as --data")
    if setup.teacher:
        raise SettingsError(
            "--low-res-epochs does not go with distillation, which --teacher, --quantize and "
            "--prune use, and which keeps classes that the data lacks"
        )
    smaller = tuple(side - _SIDE_STEP * round(_SIDE_REDUCTION * side / _SIDE_STEP) for side in size)
    if smaller == size:
        raise SettingsError("--low-res-epochs: the model's input is too small to reduce")
    try:
        graph = resize_graph(setup.trainable.graph, smaller)
        state = replace(setup.state, graph=graph, report=check_graph(graph))
        context = replace(context.with_state(state), notifier=SILENT)
        task, sampler = select_task(context).bind(context)
    except (ModelError, DataError) as error:
        raise SettingsError(
            f"--low-res-epochs: the model cannot take {smaller[0]}x{smaller[1]}. {error}"
        ) from None
    return replace(
        setup,
        model=context.model,
        task=task,
        trainable=setup.trainable._replace(graph=graph),
        training=sampler.with_rows(setup.training.rows),
        validation=None,
    )
