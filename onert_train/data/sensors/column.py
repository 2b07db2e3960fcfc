"""`RecordingColumn`: sensor recordings as samples, whole or cut into windows."""

import hashlib
from collections.abc import Sequence

import numpy as np

from ...errors import DataError
from ..columns import Column
from .recording import Recording, find_channel_order


class RecordingColumn(Column):
    """Recordings with the same channels. A row is one of them, or one `window` of one."""

    dtype = np.dtype(np.float32)
    has_values = False
    has_named_samples = True

    def __init__(self, origin: object, recordings: Sequence[Recording], window: int | None) -> None:
        self.origin = str(origin)
        self.window = window
        self.recordings = [_align_channels(recording, recordings[0]) for recording in recordings]
        self.channel_names = recordings[0].names
        self.paths = list(dict.fromkeys(recording.path for recording in recordings))
        self.resident_bytes = sum(r.values.nbytes + r.times.nbytes for r in recordings)
        starts = [_list_window_starts(len(recording.values), window) for recording in recordings]
        self.starts = np.concatenate(starts)  # Each row's first frame in its recording.
        self.owners = np.repeat(np.arange(len(recordings)), list(map(len, starts)))
        self.shape = self.owners.shape
        names = [recording.group or recording.location for recording in recordings]
        self.groups = np.unique(names, return_inverse=True)[1][self.owners]

    def get_recording(self, row: int) -> Recording:
        return self.recordings[int(self.owners[row])]

    def locate(self, row: int) -> str:
        recording = self.get_recording(row)
        if self.window is None or len(recording.values) <= self.window:
            return recording.location
        return f"{recording.location}, from reading {self.starts[row] + 1}"

    def digest(self) -> str:
        digest = hashlib.sha256(self.owners.tobytes())
        for recording in self.recordings:
            digest.update(recording.values.tobytes())
        return digest.hexdigest()


def _list_window_starts(length: int, window: int | None) -> list[int]:
    """Return the starts of consecutive windows. A rest of under half a window gets none."""
    if window is None or length <= window:
        return [0]
    return [min(index * window, length - window) for index in range(round(length / window))]


def _align_channels(recording: Recording, first: Recording) -> Recording:
    """Return a recording with its channels in the order of the first one."""
    if recording.values.shape[1] != first.values.shape[1]:
        raise DataError(
            f"{recording.path} has {recording.values.shape[1]} columns of readings, but "
            f"{first.path} has {first.values.shape[1]}"
        )
    if not (recording.names and first.names) or recording.names == first.names:
        return recording
    order = find_channel_order(recording.path, recording.names, first.names)
    return recording._replace(values=recording.values[:, order], names=first.names)
