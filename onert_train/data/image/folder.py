"""The folder of an annotated image dataset: its splits, and which image each file belongs to."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from ...errors import DataError
from ..base import leave_out
from ..folders import IMAGES, filter_by_suffix, normalize_name, sort_paths
from ..splits import (
    FilesBySplit,
    SplitFiles,
    assign_splits,
    find_listed_split,
    find_split,
    group_by_split,
)
from ..text_files import read_lines

# The lower-case names that tools give to folders with one type of file.
IMAGE_FOLDER = re.compile(r"(jpeg|png)?_?(images?|imgs?|pictures|photos|frames)|data")
ANNOTATION_FOLDER = re.compile(
    r"(\w+_)?(masks?|labels?)|annotations?|anns?|ann_dir|segmentations?|segmentationclass|"
    r"\w+annot|trimaps|gt|ground_?truths?"
)
# This adds Pascal VOC's instance masks, which are neither inputs nor targets.
NON_INPUT_FOLDER = re.compile(f"{ANNOTATION_FOLDER.pattern}|segmentationobject")
_BOX_FOLDER = re.compile(r"xmls?|txts?|boxes")


class ImageFolder:
    """The files of a dataset, which lie below its root."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.root = root
        self.files = files
        self.images = filter_by_suffix(self.files, IMAGES.suffixes)

    @cached_property
    def input_images(self) -> list[Path]:
        """The images, without those that are masks of other images."""
        candidates = {path for path in self.images if self.is_in_folder(path, NON_INPUT_FOLDER)}
        input_stems = {path.stem for path in self.images if path not in candidates}
        masks = {path for path in candidates if path.stem in input_stems}
        return [path for path in self.images if path not in masks]

    def get_folder_names(self, path: Path) -> list[str]:
        """Return the normalised names of the folders between the root and a file."""
        return list(map(normalize_name, path.parts[len(self.root.parts) : -1]))

    def get_group(self, path: Path) -> tuple[str, ...]:
        """Return a file's folder names, without those that only say what type of file it is.

        So `images/train/a.jpg` and `labels/train/a.txt` are both in the group ("train",).
        """
        patterns = IMAGE_FOLDER, ANNOTATION_FOLDER, _BOX_FOLDER
        return tuple(
            name
            for name in self.get_folder_names(path)
            if not any(pattern.fullmatch(name) for pattern in patterns)
        )

    def is_in_folder(self, path: Path, pattern: re.Pattern[str]) -> bool:
        """Return whether a file is below a folder whose name matches the pattern."""
        return any(map(pattern.fullmatch, self.get_folder_names(path)))

    def find_metadata_files(self, names: Collection[str]) -> list[Path]:
        """Return the files with one of these lower-case names, the shallowest first.

        If the root is one split of a dataset, such as `val/`, the files beside it follow.
        """
        candidates = sorted(self.files, key=lambda path: len(path.parts))
        root = self.root.resolve()
        if find_split(root.name):
            candidates += sort_paths(root.parent.iterdir())
        return [path for path in candidates if path.name.casefold() in names]

    def split_images(
        self, images: Sequence[Path], list_folder: str, declared: FilesBySplit | None = None
    ) -> SplitFiles:
        """Return the training images and, if the dataset has any, the validation images.

        The split is the `declared` one, or follows from folder names, or from lists such as
        `train.txt`. Those may be in the root, in `ImageSets/`, or in a folder named `list_folder`.
        """
        by_folder = group_by_split(images, self.get_folder_names)
        lists = {} if declared or "train" in by_folder else self._find_split_lists(list_folder)
        if not (declared or lists):
            return assign_splits(by_folder)

        matcher = ImageMatcher(self, images)
        splits = dict(declared or by_folder)
        for split, paths in lists.items():
            splits[split] = [image for path in paths for image in matcher.read_image_list(path)]
        listed = {image for paths in splits.values() for image in paths}
        for split in "train", "val":  # A split's folder counts even if the annotations omit it.
            if not splits.get(split) and listed.isdisjoint(by_folder.get(split, [])):
                splits[split] = by_folder.get(split, [])
        files = assign_splits(splits)
        training = files.train
        if lists and not splits["train"]:  # A list such as `trainval.txt` has both splits.
            training = sort_paths(set(training).difference(files.validation)) or training
        known = {*training, *files.validation, *splits.get("test", [])}
        unlisted = [path for path in images if path not in known]
        left_out = [*files.left_out, *leave_out(unlisted, "listed in no split", is_warning=True)]
        list_files = [path for paths in lists.values() for path in paths]
        return files._replace(train=training, left_out=left_out, list_files=list_files)

    def _find_split_lists(self, list_folder: str) -> FilesBySplit:
        lists: FilesBySplit = {}
        for path in self.files:
            if split := find_listed_split(path):
                folders = self.get_folder_names(path)
                if not folders or folders[-1] in (list_folder, "imagesets"):
                    lists[split] = [path]
        return lists


class ImageMatcher:
    """An index of images, which finds the one that an annotation belongs to."""

    def __init__(self, folder: ImageFolder, images: Iterable[Path]) -> None:
        self._folder = folder
        self._by_stem = defaultdict[str, list[Path]](list)
        # A stem may recur in many folders, so searching all its images each time would be slow.
        self._by_group_and_stem = defaultdict[tuple[str, ...], list[Path]](list)
        for path in images:
            stem = normalize_name(path.stem)
            self._by_stem[stem].append(path)
            self._by_group_and_stem[*folder.get_group(path), stem].append(path)

    def find_for_file(self, file: Path, stem: str | None = None) -> Path | None:
        """Return the image with the same stem as an annotation file, or with `stem`, or None.

        An image in matching folders is preferred, and one in another split is never chosen.
        """
        stem = normalize_name(stem or file.stem)
        group = self._folder.get_group(file)
        candidates = self._by_group_and_stem.get((*group, stem))
        if not candidates:
            candidates = self._by_stem.get(stem, [])
            if split := find_split(*group):
                candidates = [path for path in candidates if self._get_split(path) in (split, None)]
        return _get_only(candidates, str(file))

    def find_by_name(self, name: str, location: str, split: str | None = None) -> Path:
        """Return the image that an annotation names, by a stem or a path from another machine.

        Among images with that stem, the one in `split` wins, and then the most similar path.
        `location` says where the name was read, for messages.
        """
        named = Path(normalize_name(name).replace("\\", "/"))
        stem = named.stem if named.suffix in IMAGES.suffixes else named.name
        key = (*named.parts[:-1], stem)
        if not split and len(named.parts) > 1 and key in self._by_group_and_stem:
            candidates = self._by_group_and_stem[key]
        else:
            candidates = self._by_stem.get(stem, [])

        def rank(path: Path) -> tuple[bool, int]:
            pairs = zip(reversed(path.parts), reversed(named.parts), strict=False)
            equal_parts = sum(normalize_name(part) == named_part for part, named_part in pairs)
            return self._get_split(path) == split, equal_parts

        best_rank = max(map(rank, candidates), default=None)
        if image := _get_only([path for path in candidates if rank(path) == best_rank], location):
            return image
        raise DataError(f"{location} names the image '{name}', which is not in {self._folder.root}")

    def read_image_list(self, path: Path) -> list[Path]:
        """Return the images that a text file names, one per line."""
        lines = read_lines(path).items()
        return sort_paths({self.find_by_name(name, f"{path}, line {n}") for n, name in lines})

    def _get_split(self, image: Path) -> str | None:
        return find_split(*self._folder.get_folder_names(image))


def _get_only(candidates: Sequence[Path], location: str) -> Path | None:
    """Return the only candidate, or None if there is none. Refuse several."""
    if len(candidates) > 1:
        raise DataError(
            f"{location} may belong to {candidates[0]} or to {candidates[1]}; rename one"
        )
    return candidates[0] if candidates else None
