"""What a path given as `--data` holds: arrays by their usual names, pictures or a table."""

import mimetypes
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import DataError
from .arrays import Opener, list_archive, list_folder, reading
from .columns import Column
from .images import class_folders, open_images
from .tables import TABLE_SUFFIXES, read_table

Pair = Sequence[Column]  # Inputs and targets.

_HELD_OUT = ("val", "valid", "validation", "test")
_PARTS = ("train", *_HELD_OUT)
_TAKEN = "--data takes an .npz or CSV file, or a folder of arrays or of pictures per class"


def open_path(path: Path, label_column: str | int | None) -> tuple[Pair, Pair | Path | None]:
    """The samples, and those that the data set itself holds out, or their folder."""
    if not path.exists():
        raise DataError(f"cannot read {path}: no such file or folder")
    if path.is_file() and (path.suffix.lower() in TABLE_SUFFIXES or label_column is not None):
        return read_table(path, label_column), None
    if label_column is not None:
        raise DataError(f"--label-column goes with a CSV file, but {path} is a folder")
    if not path.is_dir():
        return _from_arrays(path, _arrays_in_file(path))
    if arrays := list_folder(path, _PARTS):
        return _from_arrays(path, arrays)
    folders = {folder.name.casefold(): folder for folder in class_folders(path)}
    if "train" in folders and class_folders(folders["train"]):
        held_out = next((folders[name] for name in _HELD_OUT if name in folders), None)
        return open_images(folders["train"]), held_out
    if not folders:
        raise DataError(f"{path} has neither x.npy and y.npy nor a subfolder of pictures per class")
    return open_images(path), None


def _arrays_in_file(path: Path) -> dict[str, Opener]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        raise DataError(
            f"{path} is a single array; give it with --input, and its labels with --target"
        )
    with reading(path), path.open("rb") as file:
        is_archive = file.read(2) == b"PK" or suffix == ".npz"
    if is_archive and (arrays := list_archive(path)):
        return arrays
    kind = mimetypes.guess_type(path)[0] or ""
    what = "a single picture" if kind.startswith("image/") else f"a {suffix or 'plain'} file"
    advice = {".zip": ". Unpack it", ".xlsx": ". Save it as CSV"}.get(suffix, "")
    raise DataError(f"{path} is {what}{' without arrays' * is_archive}; {_TAKEN}{advice}")


def _from_arrays(path: Path, arrays: Mapping[str, Opener]) -> tuple[Pair, Pair | None]:
    def pair(forms: Sequence[str]) -> Pair | None:
        for x, y in ((form.format("x"), form.format("y")) for form in forms):
            if (x in arrays) != (y in arrays):
                has, lacks = (x, y) if x in arrays else (y, x)
                raise DataError(f"{path} has {has} but not {lacks}")
            if x in arrays:
                return arrays[x](), arrays[y]()
        return None

    training = pair(["{}", "{}_train", "train_{}"])
    held_out = pair([form for part in _HELD_OUT for form in (part + "_{}", "{}_" + part)])
    if training:
        return training, held_out
    if held_out and len(arrays) < 4:  # Another pair would be the training part, by other names.
        return held_out, None
    raise DataError(f"{path} needs x and y, or x_train and y_train; it has {', '.join(arrays)}")
