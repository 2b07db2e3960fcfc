"""`Snapshot`: a saved copy of the flat weights, in a temporary file to save memory."""

import tempfile
import weakref
from collections.abc import Iterator

from ..files import wrap_temporary_errors
from ..kernels.arrays import Array
from ..transforms.quantization.requantize import QuantizationOverrides

_MAX_BYTES_IN_MEMORY = 1 << 20  # Small copies need no file, so they work on a read-only system.
_CHUNK_BYTES = 1 << 20


class Snapshot:
    """The weights at one moment, and the quantization parameters that belong to them."""

    def __init__(self, flat: Array, quantization: QuantizationOverrides) -> None:
        self.quantization = quantization
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with wrap_temporary_errors():
            if flat.nbytes > _MAX_BYTES_IN_MEMORY:
                self._file.rollover()  # Otherwise `write` would first copy it all in memory.
            self._file.write(flat.data)

    def restore(self, flat: Array) -> None:
        """Copy the saved weights into `flat`."""
        self._file.seek(0)
        self._file.readinto(flat.data.cast("B"))

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the bytes of the saved weights, in pieces."""
        self._file.seek(0)
        while chunk := self._file.read(_CHUNK_BYTES):
            yield chunk
