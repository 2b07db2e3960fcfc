"""What the annotation formats share: deciding whether to search a folder, and listing it once."""

from ...base import DataPath
from ..folder import ANNOTATION_FOLDER, ImageFolder


def may_be_annotated(data: DataPath) -> bool:
    """Return whether to search a path for boxes or masks.

    For a classifier, subfolders are classes, unless they are plainly those of a labelling tool.
    """
    if not data.may_be_media_folder:
        return False
    return data.hints.expected in ("boxes", "crops", "masks") or data.cached(_has_export_folders)


def _has_export_folders(data: DataPath) -> bool:
    """Return whether a folder has both a subfolder of images and one of annotations."""
    names = {folder.name.casefold() for folder in data.list_subfolders(data.path)}
    return bool(names & {"images", "jpegimages"}) and any(map(ANNOTATION_FOLDER.fullmatch, names))


def get_image_folder(data: DataPath) -> ImageFolder:
    """Return the listing of a folder, which all annotation formats share."""
    return data.cached(_list_folder)


def _list_folder(data: DataPath) -> ImageFolder:
    return ImageFolder(data.path, data.files)
