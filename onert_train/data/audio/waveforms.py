"""Audio files as samples, decoded once at a model's sample rate."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError, import_extra
from ...kernels.arrays import Array
from ..arrays.disk_array import DiskArray, has_room
from ..columns import FilesColumn

BLOCK_FRAMES = 1024  # Decoded audio is stored in blocks of this length.
DECODE_FRAMES = 1 << 16  # A file is decoded in chunks of this length.
MAX_AMPLITUDE = 16  # Files of floats may go somewhat beyond 1.

_LIBRARY_BYTES = 4 << 20  # The memory of soundfile and soxr, and of a chunk on its way.

# For recognising files that are cut short.
_CHUNK_SIZES = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_UNFINISHED_OGG = "lacks an end-of-stream bit"
_UNKNOWN_LENGTH = 1 << 62
_PLACEHOLDER_SIZE = 0x7F000000
_MAX_MISSING_BYTES = 64  # Some writers count their header in the size.
_MIN_DECODED_SHARE = 0.9  # Of the declared frames, which an MP3 file may only estimate.


@contextmanager
def _open_audio(path: Path) -> Iterator[Any]:
    """Open a `soundfile.SoundFile`, turning any error in reading it into a `DataError`."""
    soundfile = import_extra("soundfile", "audio", "Reading audio")
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as audio:
            # Otherwise soundfile seeks after each read, which leaves a dropout in an MP3 stream.
            audio.seekable = lambda: False
            yield audio
    except (OSError, soundfile.SoundFileError) as error:
        reason = getattr(error, "error_string", None) or error
        raise DataError(f"{path} cannot be read as audio ({reason})") from None


def _require_complete(audio: Any, path: Path) -> None:
    """Refuse a file that ends before its header says. libsndfile only notes that in its log."""
    is_cut = audio.frames >= _UNKNOWN_LENGTH or _UNFINISHED_OGG in audio.extra_info
    for declared, actual in _CHUNK_SIZES.findall(audio.extra_info):
        # A recorder that writes a stream leaves a huge placeholder as the size.
        is_cut |= int(actual) + _MAX_MISSING_BYTES < int(declared) < _PLACEHOLDER_SIZE
    if is_cut:
        raise _make_cut_error(path)


def _make_cut_error(path: Path) -> DataError:
    return DataError(f"{path} is cut short. Copy it again, or leave it out with --exclude")


class AudioColumn(FilesColumn):
    """A column of audio clips, one file per sample."""

    dtype = np.dtype(np.float32)
    noise: "AudioColumn | None" = None  # The clips of the dataset's `_background_noise_` folder.
    is_background: Array | None = None  # By row, whether its class stands for no event.
    may_be_lone_noise: Array | None = None  # By row, whether noise alone has the same class.

    def __init__(self, origin: object, paths: Sequence[Path]) -> None:
        super().__init__(origin, paths)
        self.resident_bytes += _LIBRARY_BYTES
        self.durations: list[float] = []  # In seconds.
        for path in paths:
            with _open_audio(path) as audio:
                _require_complete(audio, path)
                self.durations.append(audio.frames / audio.samplerate)

    def decode(self, row: int, sample_rate: int, channels: int) -> Iterator[Array]:
        """Yield a whole clip in chunks of shape (frames, channels), with values from -1 to 1."""
        soxr = import_extra("soxr", "audio", "Reading audio")
        with _open_audio(self.paths[row]) as audio:
            resampler = soxr.ResampleStream(audio.samplerate, sample_rate, channels)
            is_last = False
            decoded_frames = 0
            while not is_last:
                chunk = audio.read(DECODE_FRAMES, "float32", always_2d=True)
                is_last = len(chunk) < DECODE_FRAMES
                decoded_frames += len(chunk)
                if is_last and decoded_frames < _MIN_DECODED_SHARE * audio.frames:
                    raise _make_cut_error(self.paths[row])
                peak = abs(chunk).max(initial=0)
                if not peak < MAX_AMPLITUDE:  # This also refuses NaN.
                    raise DataError(f"{self.paths[row]} reaches {peak:g}, but must be from -1 to 1")
                if audio.channels != channels:
                    chunk = chunk.mean(axis=1, keepdims=True).repeat(channels, axis=1)
                if audio.samplerate != sample_rate:
                    chunk = resampler.resample_chunk(chunk, is_last)
                yield chunk


class DecodedClips:
    """All clips of a column, decoded once and stored end to end in blocks of equal length."""

    def __init__(self, column: AudioColumn, sample_rate: int, channels: int, window: int) -> None:
        self._channels = channels
        # The blocks reserved for each clip. The 2 spare ones hold its last, partial block and any
        # frames that resampling adds by rounding.
        capacities = (np.array(column.durations) * sample_rate // BLOCK_FRAMES).astype(np.intp) + 2
        shape = (int(capacities.sum()), BLOCK_FRAMES, channels)
        num_bytes = math.prod(shape) * column.dtype.itemsize
        if not has_room(num_bytes):
            raise DataError(
                f"{column.origin} takes {num_bytes >> 20:,} MB decoded; point TMPDIR at a folder "
                "with more free space"
            )
        self._blocks = DiskArray(shape, column.dtype)
        self._first_blocks = np.cumsum(capacities) - capacities
        self.resident_bytes = self._blocks.column.resident_bytes
        self.lengths = np.zeros(len(column), np.intp)  # In frames.
        self.loudest_starts = np.zeros(len(column), np.intp)  # The loudest window's first frame.
        for row in range(len(column)):
            chunks = column.decode(row, sample_rate, channels)
            length, energies = self._store_clip(chunks, self._first_blocks[row], capacities[row])
            if not length:
                raise DataError(f"{column.paths[row]} has no audio in it")
            self.lengths[row] = length
            self.loudest_starts[row] = _find_loudest_window(energies, window)

    def _store_clip(
        self, chunks: Iterator[Array], first_block: int, capacity: int
    ) -> tuple[int, list[float]]:
        """Write a clip to its blocks. Return its length, and the energy of each full block."""
        length = 0
        energies: list[float] = []
        pending = np.zeros((0, self._channels), np.float32)
        for chunk in chunks:
            length += len(chunk)
            pending = np.concatenate([pending, chunk])
            count = min(len(pending) // BLOCK_FRAMES, capacity - 1 - len(energies))
            blocks = pending[: count * BLOCK_FRAMES].reshape(count, BLOCK_FRAMES, self._channels)
            pending = pending[count * BLOCK_FRAMES :]
            self._blocks.write(int(first_block) + len(energies), blocks)
            squares = np.square(blocks).reshape(count, BLOCK_FRAMES * self._channels)
            energies += squares.sum(axis=1).tolist()
        last_block = _pad_frames(pending[:BLOCK_FRAMES], BLOCK_FRAMES)
        self._blocks.write(int(first_block) + len(energies), last_block[None])
        return min(length, (len(energies) + 1) * BLOCK_FRAMES), energies

    def read_window(self, row: int, start: int, window: int) -> Array:
        """Return `window` frames of a clip from `start` on, padded with silence."""
        stop = min(start + window, int(self.lengths[row]))
        if stop <= start:
            return np.zeros((window, self._channels), np.float32)
        block_range = np.arange(start // BLOCK_FRAMES, math.ceil(stop / BLOCK_FRAMES))
        blocks = self._blocks.column.read(self._first_blocks[row] + block_range)
        frames = np.concatenate(blocks)[start % BLOCK_FRAMES :]
        return _pad_frames(frames[: stop - start], window)


def _pad_frames(frames: Array, length: int) -> Array:
    return np.pad(frames, [(0, length - len(frames)), (0, 0)])


def _find_loudest_window(block_energies: Sequence[float], window: int) -> int:
    """Return the first frame of the window with the most energy, among those at block starts."""
    window_blocks = math.ceil(window / BLOCK_FRAMES)
    totals = np.cumsum([0, *block_energies])
    window_energies = totals[window_blocks:] - totals[:-window_blocks]
    return BLOCK_FRAMES * int(window_energies.argmax()) if len(window_energies) else 0
