"""Attachments: label files and vocabularies in the zip that TFLite's tools append to a model."""

import io
import zipfile
import zlib
from collections.abc import Mapping

from ..errors import ModelError
from .flatbuffer import Chunk, parse_with_end
from .schema import MODEL_SPEC, PLACEHOLDER_OFFSET, BufferField, ModelField

# What `zipfile` may raise on a damaged archive.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)

_MAX_UNPACKED_BYTES = 256 << 20
_END_RECORD_SIGNATURE = b"PK\x05\x06"
_MAX_END_RECORD_BYTES = 65557  # 22 bytes and a comment of up to 65,535.
_UNIX_SYSTEM = 3


def read_attachments(data: memoryview) -> dict[str, bytes]:
    """Return the files in the zip at the end of a model file, by name; {} if it has no zip."""
    tail = bytes(data[-_MAX_END_RECORD_BYTES:])
    end_record = tail.rfind(_END_RECORD_SIGNATURE)
    # Weights can contain the signature by chance, so only a record after the model counts.
    if end_record < 0 or len(data) - len(tail) + end_record < _find_model_end(data):
        return {}
    # Copy only the end of a large model. Twice the limit leaves room for the zip's headers.
    stream = io.BytesIO(data[-2 * _MAX_UNPACKED_BYTES :])
    if not zipfile.is_zipfile(stream):
        return {}
    try:
        with zipfile.ZipFile(stream) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise ModelError(
                    f"its appended zip unpacks to more than {_MAX_UNPACKED_BYTES >> 20} MB"
                )
            return {entry.filename: archive.read(entry) for entry in archive.infolist()}
    except (*ZIP_ERRORS, OSError) as error:
        raise ModelError(f"its appended zip is damaged ({error})") from None


def _find_model_end(data: memoryview) -> int:
    """Return the offset at which the flatbuffer and any buffers that follow it end."""
    root, end = parse_with_end(data, MODEL_SPEC)
    for buffer in root.tables(ModelField.BUFFERS):
        offset = buffer.get(BufferField.OFFSET, "Q")
        if offset > PLACEHOLDER_OFFSET:
            end = max(end, offset + buffer.get(BufferField.SIZE, "Q"))
    return end


class _OffsetBytesIO(io.BytesIO):
    """An in-memory file whose positions count as if `start` more bytes came before it."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self.start = start

    def tell(self) -> int:
        return self.start + super().tell()

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET:
            position -= self.start
        return self.start + super().seek(position, whence)


def make_zip_entry(name: str) -> zipfile.ZipInfo:
    """Return a zip entry that is marked as made on Unix, so all systems write the same bytes."""
    entry = zipfile.ZipInfo(name)
    entry.create_system = _UNIX_SYSTEM
    return entry


def append_zip(chunks: list[Chunk], files: Mapping[str, bytes]) -> list[Chunk]:
    """Return the model in `chunks` followed by a zip of `files`, if there are any.

    The TFLite Task Library needs the zip uncompressed, with offsets from the start of the model.
    """
    if not files:
        return chunks
    stream = _OffsetBytesIO(sum(map(len, chunks)))
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(make_zip_entry(name), content)
    return [*chunks, stream.getvalue()]
