"""The checkpoint format. docs/formats.md describes it."""

import hashlib
import json
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..files import replacing
from ..kernels.arrays import Array

FORMAT = 2
_MAGIC = b"ONERTCKP"
_PREFIX = struct.Struct("<8sIQ")  # The magic, the format and the header's length.
_DIGEST_BYTES = 32


class DamagedError(CheckpointError):
    """An earlier checkpoint may still serve."""


def write_checkpoint(
    path: Path,
    header: Mapping[str, Any],
    arrays: Mapping[str, Iterable[bytes | memoryview]],
    size: int,
) -> None:
    """Each array comes in pieces, and has `size` bytes in all."""
    text = json.dumps({**header, "arrays": list(arrays), "array_bytes": size}).encode()
    digest = hashlib.sha256()
    with replacing(path) as file:
        for pieces in ([_PREFIX.pack(_MAGIC, FORMAT, len(text)), text], *arrays.values()):
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
        file.write(digest.digest())


@dataclass(frozen=True)
class CheckpointFile:
    path: Path
    format: int
    header: dict[str, Any]
    arrays_start: int

    def read_into(self, name: str, array: Array) -> None:
        names, size = self.header["arrays"], self.header["array_bytes"]
        if name not in names or array.nbytes != size:
            raise CheckpointError(f"{self.path} has no array '{name}' of {array.nbytes} bytes")
        with self.path.open("rb") as file:
            file.seek(self.arrays_start + names.index(name) * size)
            file.readinto(array.data.cast("B"))


def read_checkpoint(path: Path) -> CheckpointFile:
    """Checks the whole file against its checksum before it believes anything in it."""
    try:
        with path.open("rb") as file:
            body, digest = path.stat().st_size - _DIGEST_BYTES, hashlib.sha256()
            if body < _PREFIX.size:
                raise DamagedError(f"{path} is cut short")
            for start in range(0, body, 1 << 20):
                digest.update(file.read(min(1 << 20, body - start)))
            if file.read() != digest.digest():
                raise DamagedError(f"{path} does not match its checksum")
            file.seek(0)
            magic, version, length = _PREFIX.unpack(file.read(_PREFIX.size))
            if magic == _MAGIC and not 1 <= version <= FORMAT:
                raise CheckpointError(
                    f"{path} has format {version}, and this release reads up to {FORMAT}; "
                    "upgrade onert-train"
                )
            header = json.loads(file.read(min(length, body)))
            size = len(header["arrays"]) * header["array_bytes"]
            if (
                magic != _MAGIC
                or not isinstance(header["arrays"], list)
                or _PREFIX.size + length + size != body
            ):
                raise DamagedError(f"{path} has an inconsistent header")
    except OSError as error:
        raise DamagedError(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(f"{path} has no valid header") from None
    return CheckpointFile(path, version, header, _PREFIX.size + length)
