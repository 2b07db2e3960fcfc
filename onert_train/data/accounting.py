"""Accounting for a dataset's files: each is used, or is named as left out, or stops the run."""

import mimetypes
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError
from .base import DataPath, Splits, leave_out
from .columns import ClassNameColumn
from .folders import AUDIO, IMAGES
from .tabular.records import CSV_SUFFIXES, JSON_SUFFIXES
from .unsupported import require_no_unsupported_annotations

_FAMILIES = {
    "image": IMAGES.suffixes,
    "audio": AUDIO.suffixes,
    "array": (".npy", ".npz"),
    "records": (*CSV_SUFFIXES, *JSON_SUFFIXES),
}


def account_for_files(data: DataPath, splits: Splits) -> Splits:
    """Return the splits of a folder, with all files that the format did not read in `left_out`.

    An unread file of the same kind as the samples may be part of the data, and is refused.
    """
    columns = [*splits.train, *splits.validation]
    sample_files = {path for column in columns for path in column.paths}
    explained = {path for entry in splits.left_out for path in entry.files}
    known = sample_files | explained | set(splits.other_files)
    unread = [path for path in data.files if path not in known]

    has_annotations = len(splits.train) > 1 and not isinstance(splits.train[1], ClassNameColumn)
    if data.hints.expected in ("boxes", "masks") and not has_annotations:
        require_no_unsupported_annotations(unread)
    families = {_get_family(suffix) for suffix in {path.suffix for path in sample_files}} - {None}
    if suspects := [path for path in unread if _get_family(path.suffix) in families]:
        raise DataError(_describe_unread(suspects, data.path))

    left_out = [
        *splits.left_out,
        *leave_out(data.excluded_files, "excluded by --exclude"),
        *leave_out(unread, "not part of this data format"),
    ]
    return splits._replace(left_out=left_out)


def _get_family(suffix: str) -> str | None:
    """Return the kind of data that files with this suffix hold, or None if it is not known."""
    for family, suffixes in _FAMILIES.items():
        if suffix.lower() in suffixes:
            return family
    medium = mimetypes.types_map.get(suffix.lower(), "").partition("/")[0]
    return medium if medium in _FAMILIES else None


def _describe_unread(files: Sequence[Path], root: Path) -> str:
    others = f" and {len(files) - 1:,} more files look" if len(files) > 1 else " looks"
    relative = files[0].relative_to(root)
    shares_folder = len(relative.parts) > 1 and len(files) > 1
    pattern = relative.parent if shares_folder else relative
    return (
        f"{files[0]}{others} like data, but would not be read, being in no class or split. Move "
        f"such files into one, or leave them out with --exclude '{pattern.as_posix()}'"
    )
