"""Accounting for a dataset's files: each is used, or is named as left out, or stops the run."""

import mimetypes
import re
from collections.abc import Sequence, Set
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

_DOWNLOAD_SUFFIXES = (".crdownload", ".download", ".part", ".partial")
_CAPITALS = re.compile("[A-Z_-]+")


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
        raise DataError(_describe_unread(suspects, data.path, sample_files))
    _require_no_unnamed_samples(unread, {path.parent for path in sample_files} - {data.path})

    left_out = [
        *splits.left_out,
        *leave_out(data.excluded_files, "excluded by --exclude"),
        *leave_out(unread, "not part of this data format"),
    ]
    return splits._replace(left_out=left_out)


def _require_no_unnamed_samples(unread: Sequence[Path], sample_folders: Set[Path]) -> None:
    """Refuse an unfinished download, and a file without a suffix that lies among the samples."""
    for path in unread:
        if path.suffix.lower() in _DOWNLOAD_SUFFIXES:
            raise DataError(
                f"{path} is an unfinished download. Finish it, or leave it out with "
                f"--exclude '*{path.suffix}'"
            )
        # Files such as LICENSE and README are named in capitals.
        if not path.suffix and path.parent in sample_folders and not _CAPITALS.fullmatch(path.name):
            raise DataError(
                f"{path} lies among the samples, but has no suffix that names its format. Add "
                "one, or leave the file out with --exclude"
            )


def _get_family(suffix: str) -> str | None:
    """Return the kind of data that files with this suffix hold, or None if it is not known."""
    for family, suffixes in _FAMILIES.items():
        if suffix.lower() in suffixes:
            return family
    medium = mimetypes.types_map.get(suffix.lower(), "").partition("/")[0]
    return medium if medium in _FAMILIES else None


def _describe_unread(files: Sequence[Path], root: Path, sample_files: Set[Path]) -> str:
    others = f" and {len(files) - 1:,} more files look" if len(files) > 1 else " looks"
    # Suggest the outermost folder that holds no sample.
    used_folders = {parent for path in sample_files for parent in path.parents}
    unused = [path for path in (files[0], *files[0].parents) if path not in used_folders]
    pattern = [path for path in unused if root in path.parents][-1].relative_to(root)
    return (
        f"{files[0]}{others} like data, but would not be read, being in no class or split. Move "
        f"such files into one, or leave them out with --exclude '{pattern.as_posix()}'"
    )
