"""Listing a dataset's files, in the same order on every system, and telling them by suffix."""

import os
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..errors import DataError
from .columns import translate_read_errors

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".tif", ".tiff", ".ppm", ".pgm"),
)


class MediaType(NamedTuple):
    """The file types of one medium: images or audio."""

    name: str  # In the plural, for messages.
    suffixes: Collection[str]
    unsupported_suffixes: Collection[str]
    recommended_formats: str

    def require_supported(self, files: Iterable[Path]) -> None:
        """Refuse files of this medium that cannot be decoded, rather than silently skip them."""
        if unsupported := filter_by_suffix(files, self.unsupported_suffixes):
            raise DataError(
                f"{unsupported[0]} is in a format that is not read; convert it to "
                f"{self.recommended_formats}"
            )


IMAGES = MediaType(
    name="images",
    suffixes=IMAGE_SUFFIXES,
    unsupported_suffixes=(".heic", ".heif", ".avif", ".jxl", ".dng", ".raw", ".svg"),
    recommended_formats="JPEG or PNG",
)
AUDIO = MediaType(
    name="audio files",
    suffixes=(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"),
    unsupported_suffixes=(".m4a", ".aac", ".wma", ".amr"),
    recommended_formats="WAV or FLAC",
)
MEDIA_SUFFIXES = {
    *IMAGES.suffixes,
    *IMAGES.unsupported_suffixes,
    *AUDIO.suffixes,
    *AUDIO.unsupported_suffixes,
}


def normalize_accents(name: str) -> str:
    """Return a file name in Unicode NFC, since macOS may store a letter apart from its accent."""
    return unicodedata.normalize("NFC", name)


def normalize_name(name: str) -> str:
    """Return a file name in a form that ignores letter case and how accents are stored."""
    return normalize_accents(name).casefold()


def sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort paths the same way on every system. Windows itself would ignore letter case."""
    return sorted(paths, key=lambda path: list(map(normalize_accents, path.parts)))


def filter_by_suffix(files: Iterable[Path], suffixes: Collection[str]) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def is_excluded(path: Path, root: Path, patterns: Sequence[str]) -> bool:
    """Return whether a pattern matches a file or folder, or a folder that it is in.

    A pattern may be a name, a path relative to `root`, or a path that begins with `root`.
    """
    if not patterns or not path.is_relative_to(root):
        return False
    parts = path.relative_to(root).parts
    prefixes = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
    names = [*parts, *prefixes, *((root / prefix).as_posix() for prefix in prefixes)]
    wanted = [normalize_name(Path(pattern).as_posix()) for pattern in patterns]
    return any(
        name == pattern or fnmatchcase(name, pattern)
        for name in map(normalize_name, names)
        for pattern in wanted
    )


def list_subfolders(folder: Path) -> list[Path]:
    """Return the visible folders directly inside `folder`, sorted."""
    with translate_read_errors(folder):
        return sort_paths(
            path for path in folder.iterdir() if path.is_dir() and _is_visible(path.name)
        )


def list_files(folder: Path) -> list[Path]:
    """Return the visible files at any depth, sorted. Links are followed, to each folder once."""

    def raise_error(error: OSError) -> NoReturn:
        raise error

    files: list[Path] = []
    visited: set[str] = set()
    with translate_read_errors(folder):
        for parent, subfolders, names in os.walk(folder, onerror=raise_error, followlinks=True):
            real_path = os.path.realpath(parent)
            if real_path in visited:
                subfolders.clear()
                continue
            visited.add(real_path)
            subfolders[:] = sorted(filter(_is_visible, subfolders))
            files += [Path(parent, name) for name in names if _is_visible(name)]
    return sort_paths(files)


def _is_visible(name: str) -> bool:
    """Return False for hidden files, and for those that macOS archives and Synology drives add."""
    return not name.startswith((".", "__MACOSX", "@eaDir"))
