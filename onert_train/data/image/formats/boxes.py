"""What the bounding-box formats share."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ....errors import DataError
from ...base import DataFormat, DataKind, DataPath, Splits, leave_out
from ...columns import Column
from ...folders import IMAGES
from ...labels import parse_class_numbers
from ..boxes import BoxAnnotations, BoxColumn, ImageBoxes
from ..column import ImageColumn
from ..crops import crop_objects
from ..folder import ImageFolder
from ..shapes import DrawnMaskColumn
from .base import get_image_folder, may_be_annotated
from .masks import has_masks

_NO_ANNOTATION = (
    "without an annotation. To mark an image as having no objects, give it an empty one"
)


class BoxFormat(DataFormat):
    """A folder of images with boxes. A subclass implements `read_annotations`."""

    @abstractmethod
    def read_annotations(self, folder: ImageFolder) -> BoxAnnotations | None:
        """Read all annotation files in a folder, or return None if it has none in this format."""

    def matches(self, data: DataPath) -> bool:
        if not may_be_annotated(data):
            return False
        # Pascal VOC has both boxes and masks, and a segmentation model wants the masks.
        if data.hints.expected == "masks" and has_masks(data):
            return False
        return data.cached(self._read_path) is not None

    def count_annotated_images(self, data: DataPath) -> int | None:
        annotations = data.cached(self._read_path)
        return len(annotations.by_image) if annotations else 0

    def read(self, data: DataPath) -> Splits:
        annotations = data.cached(self._read_path)
        assert annotations is not None
        if data.hints.expected == "masks":
            annotations = self.add_outlines(annotations)
        return make_box_splits(get_image_folder(data), annotations, data.hints.expected)

    def add_outlines(self, annotations: BoxAnnotations) -> BoxAnnotations:
        """Return the annotations with their polygons, if the format reads those only for masks."""
        return annotations

    def _read_path(self, data: DataPath) -> BoxAnnotations | None:
        return self.read_annotations(get_image_folder(data))


def unify_spellings(
    by_image: Mapping[Path, ImageBoxes],
) -> tuple[dict[Path, ImageBoxes], list[str]]:
    """Return the boxes with each class in its commonest letter case, and the sorted class names.

    People type the name anew for each box. Single letters keep their case, as "A" and "a" differ.
    Names such as "2 cat" and "10 dog" get no order here, and are later sorted by number.
    """
    counts = Counter(box.class_name for image in by_image.values() for box in image.boxes)
    commonest: dict[str, str] = {}
    for name, _ in counts.most_common():
        commonest.setdefault(name.casefold(), name)
    spellings = {name: commonest[name.casefold()] if len(name) > 1 else name for name in counts}
    unified = {}
    for path, image in by_image.items():
        boxes = [box._replace(class_name=spellings[box.class_name]) for box in image.boxes]
        unified[path] = ImageBoxes(boxes, image.size)
    names = sorted(set(spellings.values()))
    return unified, [] if parse_class_numbers(names) else names


def _make_columns(
    origin: str, paths: Sequence[Path], annotations: BoxAnnotations, kind: DataKind
) -> Sequence[Column]:
    """Return the images and their targets, in the form that the model takes."""
    images = ImageColumn(origin, paths)
    boxes = BoxColumn(origin, paths, annotations)
    if kind == "crops" and annotations.keypoint_names and not boxes.keypoint_error:
        return crop_objects(images, boxes)
    if kind == "masks":
        all_boxes = [box for image in annotations.by_image.values() for box in image.boxes]
        if any(box.outline is not None for box in all_boxes):
            classes = annotations.classes or sorted({box.class_name for box in all_boxes})
            return images, DrawnMaskColumn(boxes, paths, classes)
    return images, boxes


def make_box_splits(folder: ImageFolder, annotations: BoxAnnotations, kind: DataKind) -> Splits:
    """Pair the annotated images of each split with their targets, and leave the others out."""
    IMAGES.require_supported(folder.files)
    # "main" is for Pascal VOC, which lists its detection splits in `ImageSets/Main/`.
    files = folder.split_images(folder.input_images, "main", annotations.splits)
    masks = sorted(set(folder.images).difference(folder.input_images))
    left_out = [*annotations.left_out, *files.left_out, *leave_out(masks, "masks, not boxes")]

    def pair_with_boxes(images: Sequence[Path], split: str) -> Sequence[Column]:
        annotated = [path for path in images if path in annotations.by_image]
        if images and not annotated:
            raise DataError(
                f"none of the {len(images):,} {split} images, such as {images[0]}, has an "
                "annotation. Add those, or leave the images out with --exclude"
            )
        others = [path for path in images if path not in annotations.by_image]
        left_out.extend(leave_out(others, _NO_ANNOTATION, is_warning=True))
        if not annotated:
            return ()
        return _make_columns(str(folder.root), annotated, annotations, kind)

    training = pair_with_boxes(files.train, "training")
    validation: Sequence[Column] = ()
    # A test split is often published without its annotations.
    if files.validates_on_test and annotations.by_image.keys().isdisjoint(files.validation):
        left_out += leave_out(files.validation, "a test split without annotations")
    else:
        validation = pair_with_boxes(files.validation, "validation")
    other_files = [*annotations.files, *annotations.other_files, *files.list_files]
    return Splits(training, validation, left_out=left_out, other_files=other_files)
