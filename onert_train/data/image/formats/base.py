"""What the annotation formats share: deciding whether to search a folder, and listing it once."""

from collections.abc import Sequence

from ...base import DataPath, Splits
from ...columns import Column
from ...folders import IMAGES, list_subfolders
from ..folder import ANNOTATION_FOLDER, ImageFolder


def may_be_annotated(data: DataPath) -> bool:
    """Return whether to search a path for boxes or masks.

    For a classifier, subfolders are classes, unless they are plainly those of a labelling tool.
    """
    if not data.may_be_media_folder:
        return False
    return data.hints.expected in ("boxes", "masks") or data.cached(_has_export_folders)


def _has_export_folders(data: DataPath) -> bool:
    """Return whether a folder has both a subfolder of images and one of annotations."""
    names = {folder.name.casefold() for folder in list_subfolders(data.path)}
    return bool(names & {"images", "jpegimages"}) and any(map(ANNOTATION_FOLDER.fullmatch, names))


def get_image_folder(data: DataPath) -> ImageFolder:
    """Return the listing of a folder, which all annotation formats share."""
    return data.cached(_list_folder)


def _list_folder(data: DataPath) -> ImageFolder:
    return ImageFolder(data.path, data.config_file)


def make_splits(folder: ImageFolder, pairs: Sequence[Sequence[Column]]) -> Splits:
    """Return the splits from a pair of image and target columns, and perhaps one for validation."""
    IMAGES.require_supported(folder.files)
    return Splits(pairs[0], pairs[1] if len(pairs) > 1 else None)
