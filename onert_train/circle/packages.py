"""Reading and writing of nnpackages, the model container of Samsung ONE.

An nnpackage is a folder or a zip with a manifest, one or more models, and any other files.
"""

import io
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..errors import ModelError, WriteError
from ..files import check_writable, make_folder, open_atomic, temporary_beside, write_file
from .attachments import ZIP_ERRORS, make_zip_entry
from .flatbuffer import Chunk
from .schema import TFLITE

_MANIFEST = "metadata/MANIFEST"
_ZIP_MAGIC = b"PK\x03\x04"
# Limits against zip bombs.
_MAX_UNPACKED_BYTES = 4 << 30
_MAX_COMPRESSION_RATIO = 1000


@dataclass(frozen=True)
class Package:
    """Everything in an nnpackage except the bytes of the model that is trained."""

    model_name: str  # The path of the manifest's first model, which is the one that is trained.
    other_files: dict[str, bytes]  # By path, including the manifest.


def is_package(source: Path | bytes) -> bool:
    """Return whether `source` is a folder or a zip, and so should be read as a package."""
    if isinstance(source, bytes):
        return source.startswith(_ZIP_MAGIC)
    if not source.is_file():
        return source.is_dir()
    with source.open("rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def _validate_path(name: object, listed_in: str) -> str:
    """Return `name` as a POSIX path. Raise `ModelError` unless it stays inside the package."""
    path = PurePosixPath(str(name).replace("\\", "/"))
    if (
        not isinstance(name, str)
        or path.is_absolute()
        or ".." in path.parts
        or PureWindowsPath(name).drive
    ):
        raise ModelError(f"{listed_in} names the path '{name}', which leaves the package")
    return path.as_posix()


def _read_folder(folder: Path) -> dict[str, bytes]:
    """Return all files of a package folder, by relative path."""
    if not (folder / _MANIFEST).exists():
        raise ModelError(f"it is a folder, but no nnpackage: it has no {_MANIFEST}")
    files = {}
    for path in sorted(folder.rglob("*"), key=lambda path: path.parts):
        name = path.relative_to(folder).as_posix()
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
            raise ModelError(f"the link '{name}' leaves the package")
        if path.is_file():
            files[name] = path.read_bytes()
    return files


def _read_zip(file: Path | io.BytesIO, zip_size: int) -> dict[str, bytes]:
    """Return all files of a zipped package, by path from the folder that has the manifest."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {
                _validate_path(entry.filename, "its zip"): entry for entry in archive.infolist()
            }
            size = sum(entry.file_size for entry in entries.values())
            if size > min(_MAX_UNPACKED_BYTES, _MAX_COMPRESSION_RATIO * zip_size):
                raise ModelError(
                    f"its zip would unpack to {size:,} bytes, which is beyond the limit"
                )
            manifests = [name for name in entries if f"/{name}".endswith(f"/{_MANIFEST}")]
            if len(manifests) != 1:
                raise ModelError(f"it is a zip, but no nnpackage: it needs one {_MANIFEST}")
            root = manifests[0].removesuffix(_MANIFEST)
            return {
                name.removeprefix(root): archive.read(entry)
                for name, entry in entries.items()
                if name.startswith(root) and not entry.is_dir()
            }
    except ZIP_ERRORS as error:
        raise ModelError(f"its zip is damaged ({error})") from None


def read_package(source: Path | bytes) -> tuple[Package, memoryview]:
    """Return the package in a folder, zip file or zip's bytes, and the bytes of its first model."""
    if isinstance(source, bytes):
        files = _read_zip(io.BytesIO(source), len(source))
    elif source.is_dir():
        files = _read_folder(source)
    else:
        files = _read_zip(source, source.stat().st_size)
    try:
        manifest = json.loads(files[_MANIFEST])
        models = [_validate_path(name, _MANIFEST) for name in manifest["models"]]
        for name in manifest.get("configs", ()):
            _validate_path(name, _MANIFEST)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ModelError(f"its {_MANIFEST} is not JSON with a list of models") from None
    if not models or models[0] not in files or models[0] == _MANIFEST:
        raise ModelError(f"it does not hold the model that its {_MANIFEST} names: {models[:1]}")
    content = files.pop(models[0])
    return Package(models[0], files), memoryview(content)


def create_package(identifier: bytes) -> Package:
    """Return a minimal package for one model with the given file identifier."""
    model_type = "tflite" if identifier == TFLITE else "circle"
    model_name = f"model.{model_type}"
    manifest = {
        "major-version": "1",
        "minor-version": "2",
        "patch-version": "0",
        "models": [model_name],
        "model-types": [model_type],
    }
    return Package(model_name, {_MANIFEST: json.dumps(manifest, indent=2).encode()})


def should_write_package(path: str, source: Package | None) -> bool:
    """Return whether saving to `path` should write a package, and not a bare model file.

    That is so for a .zip, a path with a trailing slash and an existing package. If the model came
    from a package (`source`), it is so for every path that does not end in .circle or .tflite.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".zip" or path.endswith(("/", os.sep)) or Path(path, _MANIFEST).exists():
        return True
    return source is not None and suffix not in (".circle", ".tflite")


def check_package_writable(path: Path, size: int) -> None:
    """Raise `WriteError` unless a package of `size` bytes can be written to `path`."""
    if path.suffix.lower() == ".zip" or not path.exists():
        check_writable(path, size)
    elif not path.is_dir() or (any(path.iterdir()) and not (path / _MANIFEST).exists()):
        raise WriteError(f"cannot write a package to {path}: it exists and is no nnpackage")
    else:
        check_writable(path / "model", size)


def write_package(path: Path, package: Package, model: Sequence[Chunk]) -> None:
    """Write `package` with `model` in it: as a zip if `path` ends in .zip, or else as a folder."""
    check_package_writable(path, 0)
    files = {package.model_name: model}
    # The manifest comes last, so that an existing folder never names a model that it lacks.
    for name in sorted(package.other_files, key=lambda name: name == _MANIFEST):
        files[name] = [package.other_files[name]]
    if path.suffix.lower() == ".zip":
        _write_zip(path, files)
    elif path.exists():
        _write_folder(path, files)
    else:
        with temporary_beside(path, make_folder) as temporary:
            _write_folder(temporary, files)
            temporary.rename(path)


def _write_zip(path: Path, files: Mapping[str, Sequence[Chunk]]) -> None:
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, chunks in files.items():
            entry = make_zip_entry(name)
            entry.external_attr = 0o644 << 16  # The Unix file mode.
            entry.file_size = sum(map(len, chunks))  # `zipfile` chooses ZIP64 by this.
            with archive.open(entry, "w") as member:
                member.writelines(chunks)


def _write_folder(folder: Path, files: Mapping[str, Sequence[Chunk]]) -> None:
    for name, chunks in files.items():
        make_folder((folder / name).parent)
        write_file(folder / name, chunks)
