"""The zip that TFLite's metadata tools append to a model, for label files and vocabularies."""

import io
import zipfile
import zlib
from collections.abc import Mapping

from ..errors import ModelError
from . import schema
from .tree import Chunk, parse_with_end

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
_MOST_BYTES = 256 << 20
_END_RECORD, _END_RECORD_REACH = b"PK\x05\x06", 65557


def read_attachments(data: memoryview) -> dict[str, bytes]:
    tail = bytes(data[-_END_RECORD_REACH:])
    record = tail.rfind(_END_RECORD)
    # Weights can spell anything, so only what lies behind the model counts.
    if record < 0 or len(data) - len(tail) + record < _end_of_model(data):
        return {}
    stream = io.BytesIO(data[-2 * _MOST_BYTES :])
    if not zipfile.is_zipfile(stream):
        return {}
    try:
        with zipfile.ZipFile(stream) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
                raise ModelError(f"its appended zip unpacks to more than {_MOST_BYTES >> 20} MB")
            return {entry.filename: archive.read(entry) for entry in archive.infolist()}
    except (*ZIP_ERRORS, OSError) as error:
        raise ModelError(f"its appended zip is damaged ({error})") from None


def _end_of_model(data: memoryview) -> int:
    root, end = parse_with_end(data, schema.MODEL)
    for buffer in root.tables(schema.Model.BUFFERS):
        if (offset := buffer.get(schema.Buffer.OFFSET, "Q")) > 1:
            end = max(end, offset + buffer.get(schema.Buffer.SIZE, "Q"))
    return end


class _Tail(io.BytesIO):
    """The end of a file whose first `start` bytes are elsewhere."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self.start = start

    def tell(self) -> int:
        return self.start + super().tell()

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        return self.start + super().seek(position - self.start * (whence == io.SEEK_SET), whence)


def zip_entry(name: str) -> zipfile.ZipInfo:
    """Marked as Unix's, so that every system writes the same bytes."""
    entry = zipfile.ZipInfo(name)
    entry.create_system = 3
    return entry


def append_zip(chunks: list[Chunk], files: Mapping[str, bytes]) -> list[Chunk]:
    """Uncompressed and with offsets from the file's start, as the Task Library requires."""
    if not files:
        return chunks
    tail = _Tail(sum(map(len, chunks)))
    with zipfile.ZipFile(tail, "w") as archive:
        for name, content in files.items():
            archive.writestr(zip_entry(name), content)
    return [*chunks, tail.getvalue()]
