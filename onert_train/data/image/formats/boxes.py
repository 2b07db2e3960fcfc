"""What the bounding-box formats share."""

from abc import abstractmethod
from collections.abc import Sequence

from ...base import DataFormat, DataPath, Splits
from ...columns import Column
from ..boxes import BoxAnnotations, BoxColumn
from ..column import ImageColumn
from ..folder import ImageFolder
from .base import get_image_folder, make_splits, may_be_annotated
from .masks import has_masks


def may_have_boxes(data: DataPath) -> bool:
    """Return whether to search a path for boxes."""
    if not may_be_annotated(data):
        return False
    # Pascal VOC has both boxes and masks, and a segmentation model wants the masks.
    return not (data.hints.expected == "masks" and has_masks(data))


def pair_with_boxes(images: ImageColumn, annotations: BoxAnnotations) -> Sequence[Column]:
    return images, BoxColumn(images.origin, images.paths, annotations)


class PerImageBoxFormat(DataFormat):
    """A box format with one annotation file per image. A subclass implements `read_annotations`."""

    @abstractmethod
    def read_annotations(self, folder: ImageFolder) -> BoxAnnotations | None:
        """Read all annotation files in a folder, or return None if it has none in this format."""

    def matches(self, data: DataPath) -> bool:
        return may_have_boxes(data) and data.cached(self._read_path) is not None

    def read(self, data: DataPath) -> Splits:
        folder = get_image_folder(data)
        annotations = data.cached(self._read_path)
        assert annotations is not None
        # "main" is for Pascal VOC, which lists its detection splits in `ImageSets/Main/`.
        training, *held_out = folder.split_images(folder.input_images, "main", annotations.splits)
        pairs = [pair_with_boxes(training, annotations)]
        # A test split is often published without its annotations.
        if held_out and any(path in annotations.by_image for path in held_out[0].paths):
            pairs.append(pair_with_boxes(held_out[0], annotations))
        return make_splits(folder, pairs)

    def _read_path(self, data: DataPath) -> BoxAnnotations | None:
        return self.read_annotations(get_image_folder(data))
