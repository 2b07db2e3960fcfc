"""Finds the class of each recording in its path: the name of a folder, or of the file."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ..base import DataPath
from ..splits import find_split

_NUMBER_SUFFIX = re.compile(r"[ _-]*\(?\d+\)?$")
_ADVICE = "Put the recordings into a folder per class, or list the classes in --labels FILE"


class FileClasses(NamedTuple):
    """The classes that paths suggest."""

    by_folder: dict[Path, str]
    by_stem: dict[Path, str]  # For files that are in no class folder.
    doubt: str  # A message, if the paths can be read in another way too.


def find_file_classes(data: DataPath, files: Sequence[Path]) -> FileClasses:
    named = [path for path in files if not find_split(path.stem, whole_name=True)]
    stems = {path: path.name.partition(".")[0] for path in named}
    words = {path: _NUMBER_SUFFIX.sub("", stem) for path, stem in stems.items()}
    has_words = len(set(words.values())) > 1 and all(words.values())
    by_folder = _name_by_folders(data, files)
    if len(set(by_folder.values())) > 1:
        return FileClasses(by_folder, {}, _describe_repeated_words(by_folder, words))
    if has_words:  # A single folder is then only a wrapper, such as an archive's.
        return FileClasses({}, words, _describe_mixed_numbering(stems, words))
    return FileClasses(by_folder, stems if len(files) > 1 else {}, "")


def _name_by_folders(data: DataPath, files: Sequence[Path]) -> dict[Path, str]:
    """Return the class of each file that is in a folder which is no split."""
    folders = {
        path: [name for name in data.get_names(path)[:-1] if not find_split(name, whole_name=True)]
        for path in files
    }
    levels = zip(*folders.values(), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {path: names[min(shared, len(names) - 1)] for path, names in folders.items() if names}


def _describe_repeated_words(by_folder: Mapping[Path, str], words: Mapping[Path, str]) -> str:
    """Return a message if all folders have files with the same names, which may be the classes."""
    words_by_folder: dict[str, set[str]] = {}
    for path, folder in by_folder.items():
        words_by_folder.setdefault(folder, set()).add(words.get(path, ""))
    shared = sorted(set.intersection(*words_by_folder.values()) - {""})
    if len(shared) < 2:
        return ""
    return (
        f"every folder has files named {shared[0]} and {shared[1]}, so either the folders or the "
        f"files may be the classes. {_ADVICE}"
    )


def _describe_mixed_numbering(stems: Mapping[Path, str], words: Mapping[Path, str]) -> str:
    """Return a message for names such as gesture_1, gesture_2 and idle."""
    stems_by_word: dict[str, set[str]] = {}
    for path, word in words.items():
        stems_by_word.setdefault(word, set()).add(stems[path])
    if not any(names == {word} for word, names in stems_by_word.items()):
        return ""
    for word, names in stems_by_word.items():
        if len(names) > 1 and word not in names:
            first, second, *_ = sorted(names)
            return f"the files {first} and {second} may be of one class or of two. {_ADVICE}"
    return ""
