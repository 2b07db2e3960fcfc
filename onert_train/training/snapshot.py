"""A copy of the flat weights that takes no memory."""

import tempfile
import weakref
from collections.abc import Iterator

from ..edits.requantize import Grids
from ..files import writing
from ..kernels.arrays import Array


class Snapshot:
    def __init__(self, flat: Array, grids: Grids) -> None:
        self.grids = grids
        # Small copies stay in memory, where a read-only system has room for them too.
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115 - closed with this object
        weakref.finalize(self, self._file.close)
        with writing(f"a copy of the weights to {tempfile.gettempdir()}"):
            if flat.nbytes > 1 << 20:
                self._file.rollover()
            self._file.write(flat.data)

    def restore(self, flat: Array) -> None:
        self._file.seek(0)
        self._file.readinto(flat.data.cast("B"))

    def chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(1 << 20), b"")
