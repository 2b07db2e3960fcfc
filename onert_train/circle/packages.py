"""nnpackages: a folder or zip with a manifest, the models and whatever else they need."""

import io
import json
import os
import zipfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..errors import ModelError, WriteError
from ..files import check_writable, make_folder, replacing, staging, write_file
from .attachments import ZIP_ERRORS, zip_entry
from .schema import TFLITE
from .tree import Chunk

_MANIFEST = "metadata/MANIFEST"
_MOST_BYTES = 4 << 30
_MOST_EXPANSION = 1000


@dataclass(frozen=True)
class Package:
    model_name: str  # The first of the manifest's models, which is the one that trains.
    other_files: dict[str, bytes]


def is_package(source: Path | bytes) -> bool:
    if isinstance(source, bytes):
        return source.startswith(b"PK\x03\x04")
    if not source.is_file():
        return source.is_dir()
    with source.open("rb") as file:
        return is_package(file.read(4))


def _inside(name: object, what: str) -> str:
    path = PurePosixPath(str(name).replace("\\", "/"))
    if (
        not isinstance(name, str)
        or path.is_absolute()
        or ".." in path.parts
        or PureWindowsPath(name).drive
    ):
        raise ModelError(f"{what} names the path '{name}', which leaves the package")
    return path.as_posix()


def _folder_files(folder: Path) -> dict[str, bytes]:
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


def _zip_files(file: Path | io.BytesIO, packed: int) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {_inside(entry.filename, "its zip"): entry for entry in archive.infolist()}
            size = sum(entry.file_size for entry in entries.values())
            if size > min(_MOST_BYTES, _MOST_EXPANSION * packed):
                raise ModelError(
                    f"its zip would unpack to {size:,} bytes, which is beyond the limit"
                )
            manifests = [name for name in entries if f"/{name}".endswith(f"/{_MANIFEST}")]
            if len(manifests) != 1:
                raise ModelError(f"it is a zip, but no nnpackage: it needs one {_MANIFEST}")
            top = manifests[0].removesuffix(_MANIFEST)
            return {
                name.removeprefix(top): archive.read(entry)
                for name, entry in entries.items()
                if name.startswith(top) and not entry.is_dir()
            }
    except ZIP_ERRORS as error:
        raise ModelError(f"its zip is damaged ({error})") from None


def read_package(source: Path | bytes) -> tuple[Package, memoryview]:
    """The package, and the bytes of its first model."""
    if isinstance(source, bytes):
        files = _zip_files(io.BytesIO(source), len(source))
    else:
        files = (
            _folder_files(source) if source.is_dir() else _zip_files(source, source.stat().st_size)
        )
    try:
        manifest = json.loads(files[_MANIFEST])
        models = [_inside(name, _MANIFEST) for name in manifest["models"]]
        for name in manifest.get("configs", ()):
            _inside(name, _MANIFEST)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ModelError(f"its {_MANIFEST} is not JSON with a list of models") from None
    if not models or models[0] not in files or models[0] == _MANIFEST:
        raise ModelError(f"it does not hold the model that its {_MANIFEST} names: {models[:1]}")
    content = files.pop(models[0])
    return Package(models[0], files), memoryview(content)


def new_package(identifier: bytes) -> Package:
    kind = "tflite" if identifier == TFLITE else "circle"
    version = {"major-version": "1", "minor-version": "2", "patch-version": "0"}
    manifest = {**version, "models": [f"model.{kind}"], "model-types": [kind]}
    return Package(f"model.{kind}", {_MANIFEST: json.dumps(manifest, indent=2).encode()})


def wants_package(path: str, source: Package | None) -> bool:
    """A zip or a folder; after a package, any name that is not a model file's."""
    suffix = Path(path).suffix.lower()
    if suffix == ".zip" or path.endswith(("/", os.sep)) or Path(path, _MANIFEST).exists():
        return True
    return source is not None and suffix not in (".circle", ".tflite")


def check_package_writable(path: Path, size: int) -> None:
    if path.suffix.lower() == ".zip" or not path.exists():
        check_writable(path, size)
    elif not path.is_dir() or (any(path.iterdir()) and not (path / _MANIFEST).exists()):
        raise WriteError(f"cannot write a package to {path}: it exists and is no nnpackage")
    else:
        check_writable(path / "model", size)


def write_package(path: Path, package: Package, model: Sequence[Chunk]) -> None:
    check_package_writable(path, 0)
    # The manifest comes last, so that an existing folder never names a model that it lacks.
    files = {package.model_name: model} | {
        name: [package.other_files[name]]
        for name in sorted(package.other_files, key=_MANIFEST.__eq__)
    }
    if path.suffix.lower() == ".zip":
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, chunks in files.items():
                entry = zip_entry(name)
                entry.external_attr, entry.file_size = 0o644 << 16, sum(map(len, chunks))
                with archive.open(entry, "w") as member:
                    member.writelines(chunks)
        return
    with nullcontext(path) if path.exists() else staging(path, make_folder) as folder:
        for name, chunks in files.items():
            make_folder((folder / name).parent)
            write_file(folder / name, chunks)
        if folder != path:
            folder.rename(path)
