"""Reads and writes checkpoint files. docs/reference/file-formats.md describes the format.

A file has a fixed prefix, a JSON header, some arrays of equal size, and the SHA-256 of all that.
"""

import hashlib
import json
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from ...errors import CheckpointError
from ...files import open_atomic
from ...kernels.arrays import Array

FORMAT = 4
_MAGIC = b"ONERTCKP"
_PREFIX = struct.Struct("<8sIQ")  # The magic, the format and the header's length.
_DIGEST_BYTES = 32
_CHUNK_BYTES = 1 << 20


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is unreadable or corrupt. An earlier one may still be usable."""


def write_checkpoint(
    path: Path,
    header: Mapping[str, Any],
    arrays: Mapping[str, Iterable[bytes | memoryview]],
    array_bytes: int,
) -> None:
    """Write a checkpoint atomically. Each array is given in chunks, `array_bytes` in total."""
    encoded = json.dumps({**header, "arrays": list(arrays), "array_bytes": array_bytes}).encode()
    prefix = _PREFIX.pack(_MAGIC, FORMAT, len(encoded))
    digest = hashlib.sha256()
    with open_atomic(path) as file:
        for chunk in chain([prefix, encoded], *arrays.values()):
            digest.update(chunk)
            file.write(chunk)
        file.write(digest.digest())


@dataclass(frozen=True)
class CheckpointFile:
    """A verified checkpoint. Its arrays stay on disk until they are read."""

    path: Path
    format: int
    header: dict[str, Any]
    arrays_offset: int

    def read_into(self, name: str, array: Array) -> None:
        """Overwrite `array` with the stored array of this name."""
        names = self.header["arrays"]
        array_bytes = self.header["array_bytes"]
        if name not in names or array.nbytes != array_bytes:
            raise CheckpointError(f"{self.path} has no array '{name}' of {array.nbytes} bytes")
        with self.path.open("rb") as file:
            file.seek(self.arrays_offset + names.index(name) * array_bytes)
            file.readinto(array.data.cast("B"))


def read_checkpoint(path: Path) -> CheckpointFile:
    """Verify a checkpoint against its checksum, and then parse its header."""
    try:
        with path.open("rb") as file:
            content_bytes = path.stat().st_size - _DIGEST_BYTES
            if content_bytes < _PREFIX.size:
                raise DamagedCheckpointError(f"{path} is cut short")
            if not _matches_checksum(file, content_bytes):
                raise DamagedCheckpointError(f"{path} does not match its checksum")
            file.seek(0)
            magic, version, header_bytes = _PREFIX.unpack(file.read(_PREFIX.size))
            if magic == _MAGIC and not 1 <= version <= FORMAT:
                raise CheckpointError(
                    f"{path} has format {version}, and this release reads up to {FORMAT}; "
                    "upgrade onert-train"
                )
            header = json.loads(file.read(min(header_bytes, content_bytes)))
            arrays_offset = _PREFIX.size + header_bytes
            arrays_end = arrays_offset + len(header["arrays"]) * header["array_bytes"]
            has_array_names = isinstance(header["arrays"], list)
            if magic != _MAGIC or not has_array_names or arrays_end != content_bytes:
                raise DamagedCheckpointError(f"{path} has an inconsistent header")
    except OSError as error:
        raise DamagedCheckpointError(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedCheckpointError(f"{path} has no valid header") from None
    return CheckpointFile(path, version, header, arrays_offset)


def _matches_checksum(file: BinaryIO, content_bytes: int) -> bool:
    """Return whether the rest of the file is the SHA-256 of its first `content_bytes`."""
    digest = hashlib.sha256()
    for start in range(0, content_bytes, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, content_bytes - start)))
    return file.read() == digest.digest()
