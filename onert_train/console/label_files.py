"""Writes predictions as a dataset that `--data` and labelling tools read: `predict --format`.

The folder gets a copy of each image in `images/`, and the labels beside that.
"""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.image.boxes import VISIBLE
from ..data.image.decoding import ImageGeometry, import_pillow
from ..data.image.mask_values import VOID_INDEX
from ..errors import SettingsError, WriteError, import_extra
from ..files import make_folder, write_file
from ..kernels.arrays import Array
from ..tasks.prediction import LabelKind, Prediction, PredictionBatch, PredictionFormat

_MIN_KEYPOINT_SCORE = 0.3


class LabelWriter:
    """Writes each image and its labels. A subclass implements `_write_labels` and `finish`."""

    label_kind: LabelKind  # Of the predictions that the format can hold.

    def __init__(self, folder: Path, images: Sequence[Path]) -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise WriteError(f"{folder} is not an empty folder, and may hold corrected labels")
        self._folder = folder
        self._images = images
        self._names = _choose_names(images)
        self._format = PredictionFormat()

    def add(self, batch: PredictionBatch) -> None:
        predictions = batch.predictions
        if not predictions.format or predictions.format.label_kind != self.label_kind:
            raise SettingsError(
                "--format yolo and coco are for detectors and keypoint models, and --format png "
                "is for segmenters"
            )
        self._format = predictions.format
        for row, answers in zip(batch.rows, predictions.answers, strict=True):
            image = self._images[row]
            self._write(Path("images", self._names[row]), image.read_bytes())
            self._write_labels(self._names[row], ImageGeometry.read(image).upright_size, answers)

    def finish(self) -> None:
        """Write the files that describe the whole dataset."""
        raise NotImplementedError

    def _write_labels(self, name: Path, size: tuple[int, int], found: Sequence[Prediction]) -> None:
        raise NotImplementedError

    def _write(self, name: Path | str, content: bytes) -> None:
        path = self._folder / name
        make_folder(path.parent)
        write_file(path, [content])

    def _get_class(self, prediction: Prediction) -> int:
        assert prediction.index is not None
        return prediction.index


def _choose_names(images: Sequence[Path]) -> list[Path]:
    """Return a name with its own stem for each image, which keeps any subfolders."""
    paths = [path.resolve().parent / path.name for path in images]
    folders = {path.parent for path in paths}
    if len(set(paths)) < len(paths):
        raise SettingsError("--format needs each image once; give images without annotations")
    root = os.path.commonpath(folders) if len({path.drive for path in folders}) == 1 else None
    names = []
    taken = set()
    for path in paths:
        name = first = path.relative_to(root or path.anchor)
        number = 1
        while (key := str(name.with_suffix("")).casefold()) in taken:
            number += 1
            name = first.with_stem(f"{first.stem}_{number}")
        taken.add(key)
        names.append(name)
    return names


def _list_objects(
    found: Sequence[Prediction], size: tuple[int, int]
) -> list[tuple[Prediction, Array, Array]]:
    """Return each object inside the image, with its clipped corners and its COCO keypoints."""
    objects = []
    for prediction in found:
        corners = np.reshape(prediction.box or (), (2, 2)).clip(0, size)
        keypoints = np.zeros((0, 3))
        if prediction.keypoints is not None:
            positions, scores = np.hsplit(prediction.keypoints, [2])
            is_inside = (positions == positions.clip(0, size)).all(axis=1, keepdims=True)
            is_found = is_inside & (scores >= _MIN_KEYPOINT_SCORE)
            keypoints = np.where(is_found, np.c_[positions, np.full(len(scores), VISIBLE)], 0)
        if (corners[1] > corners[0]).all():
            objects.append((prediction, corners, keypoints))
    return objects


class _YoloWriter(LabelWriter):
    label_kind = "objects"

    def _write_labels(self, name: Path, size: tuple[int, int], found: Sequence[Prediction]) -> None:
        lines = []
        for prediction, corners, keypoints in _list_objects(found, size):
            start, stop = corners / size
            numbers = np.r_[(start + stop) / 2, stop - start, (keypoints / (*size, 1)).ravel()]
            cells = [str(self._get_class(prediction)), *(f"{n:.6g}" for n in numbers.round(6))]
            lines.append(" ".join(cells) + "\n")
        self._write(Path("labels", name.with_suffix(".txt")), "".join(lines).encode())

    def finish(self) -> None:
        names = dict(enumerate(self._format.class_names))
        # Ultralytics needs a validation split, so the training images stand in for one.
        config: dict[str, Any] = {"train": "images", "val": "images", "names": names}
        if keypoints := list(self._format.keypoint_names):
            config["kpt_shape"] = [len(keypoints), 3]
            config["kpt_names"] = {index: list(keypoints) for index in names}
        yaml = import_extra("yaml", "images", "--format yolo")
        self._write("data.yaml", yaml.safe_dump(config, sort_keys=False).encode())


class _CocoWriter(LabelWriter):
    label_kind = "objects"

    def __init__(self, folder: Path, images: Sequence[Path]) -> None:
        super().__init__(folder, images)
        self._records: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def _write_labels(self, name: Path, size: tuple[int, int], found: Sequence[Prediction]) -> None:
        image_id = len(self._records) + 1
        width, height = size
        self._records.append(
            {"id": image_id, "file_name": name.as_posix(), "width": width, "height": height}
        )
        for prediction, (start, stop), keypoints in _list_objects(found, size):
            annotation = {
                "id": len(self._annotations) + 1,
                "image_id": image_id,
                "category_id": self._get_class(prediction) + 1,
                "bbox": np.r_[start, stop - start].round(3).tolist(),
                "area": round(float((stop - start).prod()), 3),
                "iscrowd": 0,
                "score": prediction.score,
            }
            if len(keypoints):
                annotation["keypoints"] = keypoints.round(3).ravel().tolist()
                annotation["num_keypoints"] = int(np.count_nonzero(keypoints[:, 2]))
            self._annotations.append(annotation)

    def finish(self) -> None:
        keypoints = list(self._format.keypoint_names)
        extras = {"keypoints": keypoints, "skeleton": []} if keypoints else {}
        names = enumerate(self._format.class_names, 1)
        content = {
            "info": {},
            "images": self._records,
            "annotations": self._annotations,
            "categories": [{"id": number, "name": name, **extras} for number, name in names],
        }
        self._write("annotations.json", json.dumps(content).encode())


class _MaskWriter(LabelWriter):
    """Writes class indices at the image's size, with a palette so that a viewer shows them."""

    label_kind = "masks"

    def _write_labels(self, name: Path, size: tuple[int, int], found: Sequence[Prediction]) -> None:
        if len(self._format.class_names) > VOID_INDEX:
            raise SettingsError(f"--format png holds at most {VOID_INDEX} classes")
        assert found[0].mask is not None
        classes = np.full(found[0].mask.shape, VOID_INDEX, np.uint8)
        for prediction in found:
            classes[prediction.mask] = self._get_class(prediction)
        pillow = import_pillow()
        mask = pillow.fromarray(classes).resize(size, pillow.Resampling.NEAREST)
        mask.putpalette(_make_palette().tobytes())
        encoded = io.BytesIO()
        mask.save(encoded, "PNG")
        self._write(Path("masks", name.with_suffix(".png")), encoded.getvalue())

    def finish(self) -> None:
        lines = ["# label:color_rgb:parts:actions"]  # As in CVAT's segmentation masks.
        for name, colour in zip(self._format.class_names, _make_palette().tolist(), strict=False):
            lines.append(f"{' '.join(name.split())}:{','.join(map(str, colour))}::")
        self._write("labelmap.txt", "\n".join([*lines, ""]).encode(errors="replace"))


def _make_palette() -> Array:
    """Return Pascal VOC's colours, which deal the bits of an index out to red, green and blue."""
    bits = np.arange(256)[:, None] >> np.arange(9) & 1
    return np.asarray([128, 64, 32] @ bits.reshape(256, 3, 3), np.uint8)


LABEL_WRITERS: dict[str, type[LabelWriter]] = {
    "yolo": _YoloWriter,
    "coco": _CocoWriter,
    "png": _MaskWriter,
}
