"""Audio files as samples: resampled to a model's rate, and cut into windows of its length."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError, import_extra
from ...graph.ir import format_shape
from ...kernels.arrays import Array
from ..arrays.disk_array import DiskArray, has_room
from ..arrays.feed import ArrayFeed
from ..columns import FilesColumn
from ..feed import BatchIndex
from ..ports import Port, squeeze_shape
from ..scaling import Scaling

BLOCK_FRAMES = 1024  # Decoded audio is stored in blocks of this length.
DECODE_FRAMES = 1 << 16  # A file is decoded in chunks of this length.
MAX_AMPLITUDE = 16  # Files of floats may go somewhat beyond 1.

_LIBRARY_BYTES = 4 << 20  # The memory of soundfile and soxr, and of a chunk on its way.

# A model input beyond these limits is taken for features, not a waveform.
MIN_WAVEFORM_FRAMES = 256
MAX_CHANNELS = 2


# For recognising files that are cut short.
_CHUNK_SIZES = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_UNFINISHED_OGG = "lacks an end-of-stream bit"
_UNKNOWN_LENGTH = 1 << 62
_PLACEHOLDER_SIZE = 0x7F000000
_MAX_MISSING_BYTES = 64  # Some writers count their header in the size.
_MIN_DECODED_SHARE = 0.9  # Of the declared frames, which an MP3 file may only estimate.

_FEATURES_ADVICE = (
    "A model that takes features, such as spectrograms, needs them computed as its app does: give "
    "them as arrays, or with Data.from_samples"
)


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


class _DecodedClips:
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


class AudioFeed(ArrayFeed):
    """A feed of waveforms, which takes one window of the model's input length from each clip.

    If the batch has `parts`, part n is the clip's n-th consecutive window. Otherwise the window is
    random under augmentation, and else the loudest. `port` describes the model's input.
    """

    def __init__(
        self, column: AudioColumn, port: Port, sample_rate: int | None, scaling: Scaling | None
    ) -> None:
        super().__init__(column, port.sample_shape, port.dtype, scaling)
        sizes = squeeze_shape(port.sample_shape)
        self._window = max(sizes, default=1)
        channels = min(sizes) if len(sizes) > 1 else 1
        model_input = f"the input '{port.name}' is {format_shape(port.shape)}"
        if len(sizes) > 2 or channels > MAX_CHANNELS or self._window < MIN_WAVEFORM_FRAMES:
            raise DataError(f"{column.origin} holds audio, but {model_input}. {_FEATURES_ADVICE}")
        if not sample_rate:
            raise DataError(
                f"{column.origin} holds audio, and {model_input}. If that is a waveform, give its "
                f"--sample-rate, since the model does not state it. {_FEATURES_ADVICE}"
            )
        if port.dtype.kind != "f" and port.dtype != np.int16:
            raise DataError(f"audio needs an input of real numbers or int16, not {port.dtype}")
        self._sample_rate = sample_rate
        self._channels_first = sizes[0] == channels
        self._clips = _DecodedClips(column, sample_rate, channels, self._window)
        self.resident_bytes = self._clips.resident_bytes
        self.part_counts = np.maximum(np.rint(self._clips.lengths / self._window), 1).astype(
            np.intp
        )

    def digest(self) -> str:
        return f"{self.column.digest()} at {self._sample_rate} Hz"

    def fill(self, batch: BatchIndex, out: Array) -> None:
        for position, (row, sample) in enumerate(zip(batch.rows.tolist(), out, strict=True)):
            start = self._choose_start(batch, position, row)
            frames = self._clips.read_window(row, start, self._window)
            if self.dtype == np.int16:
                frames = np.rint(frames.clip(-1, 1) * np.iinfo(np.int16).max)
            if self._channels_first:
                frames = frames.T
            np.copyto(sample, frames.reshape(sample.shape), casting="unsafe")
        if self.scaling:
            self.scaling.apply(out, out)

    def _choose_start(self, batch: BatchIndex, position: int, row: int) -> int:
        """Return the first frame of the window for the sample at this position in the batch."""
        if batch.parts is not None:
            return int(batch.parts[position]) * self._window
        last_start = max(0, int(self._clips.lengths[row]) - self._window)
        offset = batch.draw_augmentation(row).audio_offset
        if offset is None:
            return min(int(self._clips.loudest_starts[row]), last_start)
        return round(offset * last_start)
