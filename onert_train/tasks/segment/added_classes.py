"""`--add-classes` for a segmenter, whose new masks show the old classes' objects as background."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.heads import find_output_and_num_classes
from ...circle.metadata_reader import has_class_names
from ...data.image.mask_values import encode_grey, format_mask_value
from ...data.image.masks import MaskColumn
from ...data.labels import ClassIndex
from ...errors import DataError
from ...kernels.arrays import Array
from ...state import ModelState
from ...transforms import changes
from ..base import TaskContext
from ..losses.builtin import BuiltInLoss
from ..outputs.class_names import format_list
from ..outputs.head_size import choose_old_names, report_new_classes
from .mask_classes import list_present_values


def add_mask_classes(context: TaskContext, masks: MaskColumn, loss_at: str | None) -> ModelState:
    """Return the segmenter with the masks' new classes after its own."""
    state = context.state
    output, count = find_output_and_num_classes(state, loss_at)
    names = choose_old_names(context.dataset.read_class_names(), state, output, count)
    if not has_class_names(names):
        names = [f"class {index}" for index in range(count)]
    lookup = ClassIndex(names)
    ignored = (
        []
        if context.settings.ignore_label is None
        else [encode_grey(context.settings.ignore_label)]
    )
    foreground = [value for value in list_present_values(masks, ignored) if value]
    unnamed = [value for value in foreground if not masks.get_class_name(value)]
    if unnamed:
        listing = format_list(map(format_mask_value, unnamed))
        raise DataError(
            f"nothing says whether the mask values {listing} of {masks.origin} are new classes. "
            "Name them in a labelmap.txt there, with lines such as 'tube:1' or 'tube:255,0,0'"
        )
    mask_names = [str(masks.get_class_name(value)) for value in foreground]
    names += [name for name in dict.fromkeys(mask_names) if lookup.find(name) is None]
    if len(names) == count:
        context.notifier.info("The data has no class that the model lacks, so none is added.")
        return state
    report_new_classes(names, count, context.notifier)
    colours = list(state.mask_colours(output))
    extended = changes.with_extended_head(state, loss_at, names)
    return extended.with_metadata(
        {}, {}, {output: colours + [-1] * (len(names) - count)} if colours else {}
    )


@dataclass(frozen=True, eq=False)
class AddedClassLoss(BuiltInLoss):
    """Cross-entropy in which background means any class that the masks lack. Those never change.

    Cermelli et al. 2020, "Modeling the Background for Incremental Learning in Semantic
    Segmentation".
    """

    absent_classes: Sequence[int] = ()

    @property
    def is_plain_cross_entropy(self) -> bool:
        return False

    def compute(
        self, outputs: Sequence[Array], targets: Sequence[Array], gradients: Sequence[Array]
    ) -> Array:
        view = self.encoding.classes.view
        logits = view(outputs[0])
        kept = [0, *self.absent_classes]
        merged = logits.copy()
        highest = logits[:, :, kept].max(axis=2, keepdims=True)
        total = np.exp(logits[:, :, kept] - highest).sum(axis=2, keepdims=True)
        merged[:, :, kept] = highest - 100
        merged[:, :, :1] = highest + np.log(total)
        losses = super().compute([merged.reshape(outputs[0].shape)], targets, gradients)
        view(gradients[0])[:, :, kept] = 0
        return losses
