"""The files of a data set's folder: what each is, whose partner, and in which part of a split."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from ..errors import DataError
from .cells import read_lines
from .columns import reading
from .images import ImageColumn

PICTURES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
PICTURES |= {".ppm", ".pgm"}
SOUNDS = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
PICTURE_FOLDER = re.compile(r"(jpeg|png)?_?(images?|imgs?|pictures|photos|frames)|data")
MASK_FOLDER = re.compile(
    r"(\w+_)?(masks?|labels?)|annotations?|anns?|ann_dir|segmentations?|segmentationclass|"
    r"\w+annot|trimaps|gt|ground_?truths?"
)
DRAWN_FOLDER = re.compile(f"{MASK_FOLDER.pattern}|segmentationobject")
_BOX_FOLDER = re.compile(r"xmls?|txts?|boxes")
_PART = re.compile(
    r"(?:^|[_ .-])(train|val|test)(?:ing|id|idation)?(?:_?set)?(?:\d{4})?(?:$|[_ .-])"
)
_LIST = re.compile(r"(?:autosplit_)?(train|val|test|trainval)(?:id|idation)?\.txt")
_OTHER_PICTURES = (".heic", ".heif", ".avif", ".jxl", ".dng", ".raw", ".svg")
_OTHER_SOUNDS = (".m4a", ".aac", ".wma", ".amr")
MEDIA = {*PICTURES, *SOUNDS, *_OTHER_PICTURES, *_OTHER_SOUNDS}

Parts = dict[str | None, list[Path]]
"""Files by their part of the data."""


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def composed(name: str) -> str:
    """macOS may store a letter apart from its accent."""
    return unicodedata.normalize("NFC", name)


def in_order(path: Path) -> list[str]:
    """The same on every system. Windows would sort paths without regard to letter case."""
    return list(map(composed, path.parts))


def subfolders(folder: Path) -> list[Path]:
    with reading(folder):
        found = (path for path in folder.iterdir() if path.is_dir() and _is_visible(path.name))
        return sorted(found, key=in_order)


def files_in(folder: Path) -> list[Path]:
    """At any depth and through links, in the order of their paths."""

    def fail(error: OSError) -> None:
        raise error

    found, seen = list[Path](), set[str]()
    with reading(folder):
        for place, folders, names in os.walk(folder, onerror=fail, followlinks=True):
            is_new = (real := os.path.realpath(place)) not in seen
            seen.add(real)
            folders[:] = sorted(filter(_is_visible, folders)) * is_new
            found += [Path(place, name) for name in names if _is_visible(name)] * is_new
    return sorted(found, key=in_order)


def ending_in(suffixes: Collection[str], files: Iterable[Path]) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def require_read_formats(files: Iterable[Path], kind: Collection[str]) -> None:
    """`kind` is the pictures or the sounds."""
    others, better = (
        (_OTHER_SOUNDS, "WAV or FLAC") if kind is SOUNDS else (_OTHER_PICTURES, "JPEG or PNG")
    )
    for path in ending_in(others, files):
        raise DataError(f"{path} is in a format that is not read; convert it to {better}")


def folded(name: str) -> str:
    return composed(name).casefold()


def part_named(*names: str, is_whole: bool = False) -> str | None:
    """`train`, `val` or `test`, by the last of these names that is or holds such a word."""
    find = _PART.fullmatch if is_whole else _PART.search
    return next((match[1] for name in reversed(names) if (match := find(name.casefold()))), None)


def by_part(paths: Sequence[Path], names_of: Callable[[Path], Sequence[str]]) -> Parts:
    """Unless all have a part, `train_station` is just a name."""
    is_whole, parts = not all(part_named(*names_of(path)) for path in paths), Parts()
    for path in paths:
        parts.setdefault(part_named(*names_of(path), is_whole=is_whole), []).append(path)
    return parts


def held_out_of(parts: Parts) -> list[Path]:
    return parts.get("val") or parts.get("test", [])


class Tree:
    def __init__(self, root: Path, index: Path | None = None) -> None:
        """`index` is the file that describes the data set, if the user has named it."""
        self.root, self.index, self.files = root, index, files_in(root)
        self.pictures = ending_in(PICTURES, self.files)

    @cached_property
    def photos(self) -> list[Path]:
        """The pictures that are no masks of others."""
        drawn = {path for path in self.pictures if self.is_within(DRAWN_FOLDER, path)}
        stems = {path.stem for path in self.pictures if path not in drawn}
        return [path for path in self.pictures if not (path in drawn and path.stem in stems)]

    def folders_of(self, path: Path) -> list[str]:
        return list(map(folded, path.parts[len(self.root.parts) : -1]))

    def is_within(self, kind: re.Pattern[str], path: Path) -> bool:
        return any(map(kind.fullmatch, self.folders_of(path)))

    def own_folders(self, path: Path) -> tuple[str, ...]:
        """Without those that only say what kind of file it is."""
        kinds = PICTURE_FOLDER, MASK_FOLDER, _BOX_FOLDER
        return tuple(n for n in self.folders_of(path) if not any(k.fullmatch(n) for k in kinds))

    def named(self, names: Collection[str]) -> list[Path]:
        """Files for the whole data set, which may lie above a folder with one part of it."""
        is_part = part_named(self.root.resolve().name) is not None
        above = sorted(self.root.resolve().parent.iterdir(), key=in_order) if is_part else []
        own = sorted(self.files, key=lambda path: len(path.parts))
        return [path for path in (*own, *above) if path.name.casefold() in names]

    def split(
        self, pictures: Sequence[Path], lists: str, stated: Parts | None = None
    ) -> list[ImageColumn]:
        """Those that train, and any that are held out: as stated, by folders, or by `lists`."""
        parts = stated or by_part(pictures, self.folders_of)
        if "train" not in parts:
            parts |= self._listed(pictures, lists)
        given = parts.get("train") or parts.get("trainval") or parts.get(None, [])
        held_out = set(held_out_of(parts))
        if not (training := [path for path in given if path not in held_out]):
            return [ImageColumn(self.root, pictures)]
        sides = training, sorted(held_out, key=in_order)
        columns = [ImageColumn(self.root, own) for own in sides if own]
        if unused := sorted(set(pictures).difference(*sides), key=in_order):
            columns[0].notes = [
                f"{len(unused):,} pictures, such as {unused[0]}, are in neither the training nor "
                "the validation part, and are not used."
            ]
        return columns

    def _listed(self, pictures: Sequence[Path], folder: str) -> Parts:
        partners, parts = Partners(self, pictures), Parts()
        for path in self.files:
            match = _LIST.fullmatch(path.name.casefold())
            if match and self.folders_of(path)[-1:] in ([], [folder], ["imagesets"]):
                parts[match[1]] = partners.listed_in(path)
        return parts


class Partners:
    """Finds the picture that another file belongs to."""

    def __init__(self, tree: Tree, pictures: Iterable[Path]) -> None:
        self._tree, self._by_stem = tree, defaultdict[str, list[Path]](list)
        self._by_place = defaultdict[tuple[str, ...], list[Path]](list)  # Stems may repeat often.
        for path in pictures:
            self._by_stem[stem := folded(path.stem)].append(path)
            self._by_place[*tree.own_folders(path), stem].append(path)

    def of(self, file: Path, stem: str | None = None) -> Path | None:
        """By its name and, among namesakes, by its folders."""
        stem, folders = folded(stem or file.stem), self._tree.own_folders(file)
        if not (found := self._by_place.get((*folders, stem))):
            parts = part_named(*folders), None
            found = self._by_stem.get(stem, [])
            found = [
                p for p in found if not parts[0] or part_named(*self._tree.folders_of(p)) in parts
            ]
        return _single(found, str(file))

    def listed_in(self, path: Path) -> list[Path]:
        listed = {self.stated(entry, f"{path}, line {n}") for n, entry in read_lines(path).items()}
        return sorted(listed, key=in_order)

    def stated(self, name: str, place: str, part: str | None = None) -> Path:
        """`name` may be a stem, or a path on another machine."""
        given = Path(folded(name).replace("\\", "/"))
        stem = given.stem if given.suffix in PICTURES else given.name
        is_placed = not part and given.parts[1:] and (*given.parts[:-1], stem) in self._by_place
        found = (
            self._by_place[*given.parts[:-1], stem] if is_placed else self._by_stem.get(stem, [])
        )

        def likeness(path: Path) -> tuple[bool, int]:
            ends = zip(reversed(path.parts), reversed(given.parts), strict=False)
            is_in_part = part_named(*self._tree.folders_of(path)) == part
            return is_in_part, sum(folded(own) == other for own, other in ends)

        best = max(map(likeness, found), default=None)
        if picture := _single([path for path in found if likeness(path) == best], place):
            return picture
        raise DataError(f"{place} names the picture '{name}', which is not in {self._tree.root}")


def _single(found: Sequence[Path], place: str) -> Path | None:
    if found[1:]:
        raise DataError(f"{place} may belong to {found[0]} or to {found[1]}; rename one")
    return found[0] if found else None
