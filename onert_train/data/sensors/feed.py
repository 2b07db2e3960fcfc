"""The feed of an input that takes windows of sensor readings."""

from collections.abc import Sequence

import numpy as np

from ...errors import DataError
from ...graph.ir import format_shape
from ...kernels.arrays import Array
from ..feed import BatchIndex
from ..ports import Port, squeeze_shape
from ..scaling import Scaling
from ..windows import WindowFeed
from .column import RecordingColumn
from .recording import count_window_rows, find_channel_order


class RecordingFeed(WindowFeed):
    """A feed of windows. Augmentation moves each by up to half its length within its recording."""

    column: RecordingColumn

    def __init__(
        self, column: RecordingColumn, port: Port, names: Sequence[str], scaling: Scaling | None
    ) -> None:
        """`names` are the channels that the model was trained on, if those are known."""
        super().__init__(column, port.sample_shape, port.dtype, scaling)
        channels = column.recordings[0].values.shape[1]
        shape = squeeze_shape(port.sample_shape)
        window = count_window_rows(shape, channels)
        if window is None:
            raise DataError(
                f"{column.origin} has {channels} channels, but the input '{port.name}' is "
                f"{format_shape(port.shape)}"
            )
        self._is_channels_first = len(shape) == 2 and shape[1] != channels
        self._order = list(range(channels))
        self.channel_names = column.channel_names
        # A model that was trained on a table of whole windows has a name for each value.
        if len(names) not in (0, channels, window * channels):
            raise DataError(
                f"{column.origin} has {channels} channels, but the model was trained on "
                f"{', '.join(names)}"
            )
        if len(names) == channels and column.channel_names:
            self._order = find_channel_order(column.origin, column.channel_names, names)
            self.channel_names = names
        lengths = np.array([len(recording.values) for recording in column.recordings])
        self.set_windows(window, lengths[column.owners])
        if column.window:  # Each row is a window already.
            self.part_counts = None

    def describe_windows(self) -> str:
        channels = ", ".join(self.channel_names) or f"{len(self._order)} columns"
        count = len(self.column.recordings)
        subject = "1 recording is" if count == 1 else f"{count:,} recordings are"
        return f"{subject} read in windows of {self.window:,} rows of {channels}."

    def get_time(self, row: int, frame: float) -> float:
        times = self.column.get_recording(row).times
        return float(times[min(int(frame), len(times) - 1)])

    def fill(self, batch: BatchIndex, out: Array) -> None:
        for position, (row, sample) in enumerate(zip(batch.rows.tolist(), out, strict=True)):
            values = self.column.get_recording(row).values
            start = int(self.column.starts[row])
            if batch.parts is not None:
                start += int(batch.parts[position]) * self.hop
            elif (offset := batch.draw_augmentation(row).window_offset) is not None:
                start += round((offset - 0.5) * self.window)
            start = max(0, min(start, len(values) - self.window))
            # A short recording repeats its last row, since zeros would be a sudden jump.
            window = values.take(np.arange(start, start + self.window), axis=0, mode="clip")
            window = window[:, self._order]
            sample[...] = (window.T if self._is_channels_first else window).reshape(sample.shape)
        if self.scaling:
            self.scaling.apply(out, out)
