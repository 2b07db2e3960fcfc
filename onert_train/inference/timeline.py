"""Finds events in long recordings, by sliding the model's window over them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..data.audio.background import is_background_class
from ..data.audio.feed import AudioFeed
from ..data.sampler import Sampler
from ..data.windows import WindowFeed
from ..errors import SettingsError
from ..kernels.arrays import Array
from ..runtime.executable import Executable
from ..tasks.base import TaskContext
from ..tasks.bound_task import make_sampler
from ..tasks.inputs.binding import bind_inputs, rebind_outputs
from ..tasks.outputs.activations import find_output_head, to_class_probabilities
from ..tasks.prediction import Prediction, get_class_name, require_name_count
from ..training.config import Hardware
from .events import Event, ScoreTrack, find_events

_HOPS_PER_WINDOW = 10
# Without a warm-up, a streaming model starts each window afresh, so only the last third is used.
_HOPS_PER_STREAM_WINDOW = 3
# The scores of this many consecutive windows or calls are averaged. microWakeWord averages 5 calls.
_SMOOTHED_WINDOWS = 3
_SMOOTHED_CALLS = 5


class Timeline:
    """A classifier that is compiled to score recordings window by window."""

    def __init__(self, context: TaskContext) -> None:
        state, dataset = context.state, context.dataset
        outputs = state.find_loss_tensors(context.settings.loss_at)[:1]
        inputs = bind_inputs(context.model, outputs, dataset, context.notifier, is_strict=False)
        self.sampler = make_sampler(inputs.feeds, dataset)
        feed = self.sampler.window_feed
        if feed is None:
            raise SettingsError("--timeline needs audio files or sensor recordings")
        ports, program = rebind_outputs(state, inputs.ports, self.sampler, outputs, outputs)
        self._activation = find_output_head(program.producers(), program.outputs[0]).activation
        self._steps = ports.timing.steps if ports.timing else 0
        self._warm_up = ports.timing.warm_up if ports.timing else 0
        (port,) = ports.outputs
        size = math.prod(port.step_shape)
        require_name_count(context.class_names, size)
        names = context.class_names or state.labels(port.index)
        if not (
            port.tensor.is_real and size == port.step_shape[-1] and (names or self._activation)
        ):
            raise SettingsError(f"events need class scores, which {state.name} does not output")
        if size == 1 and len(names) < 2:
            names = ["0", *names]
        self._names = [get_class_name(names, index) for index in range(max(size, 2))]
        self._is_event = np.ones(len(self._names), bool)
        if isinstance(feed, AudioFeed):
            self._is_event = ~np.array(list(map(is_background_class, self._names)))
            self._is_event[0] &= size > 1 or not self._is_event[1]
        self.has_background = not self._is_event.all()

        self._call_stride = feed.layout.stride if self._steps and isinstance(feed, AudioFeed) else 0
        hop = max(1, feed.window // _HOPS_PER_WINDOW)
        if self._warm_up:
            hop = self._call_stride * (self._steps - self._warm_up)
        elif self._steps:
            hop = self._call_stride * max(1, self._steps // _HOPS_PER_STREAM_WINDOW)
        self.feed: WindowFeed = feed.slide(hop)
        feeds = {field: self.feed if old is feed else old for field, old in inputs.feeds.items()}
        self._parts = Sampler(feeds, self.sampler.rows).split_into_parts()
        assert self.feed.part_counts is not None
        self._part_ends = np.cumsum(self.feed.part_counts)
        hardware = Hardware.from_settings(replace(context.settings, distributed=False))
        limits = hardware.make_limits(context.settings.batch_size)
        self._executable = Executable(state.graph, ports, self._parts, limits)

    def score(self, row: int) -> ScoreTrack:
        """Return the likeliest event class at each moment of a recording, with its score."""
        length = int(self.feed.frame_counts[row])
        smoothed = _SMOOTHED_CALLS if self._steps else _SMOOTHED_WINDOWS
        classes, scores = [], []
        history: Array | None = None
        for block in self._iterate_probabilities(row):
            if history is None:
                history = block[:1].repeat(smoothed - 1, axis=0)
            block = np.concatenate([history, block])
            history = block[1 - smoothed :]
            means = np.lib.stride_tricks.sliding_window_view(block, smoothed, axis=0).mean(axis=2)
            means *= self._is_event
            classes.append(means.argmax(axis=1))
            scores.append(means.max(axis=1))
        track = ScoreTrack(np.concatenate(classes), np.concatenate(scores))
        if self._steps:  # The last window may be padded with silence.
            count = math.ceil(length / self._call_stride) + smoothed
            return ScoreTrack(track.classes[:count], track.scores[:count])
        return track

    def _iterate_probabilities(self, row: int) -> Iterator[Array]:
        """Yield the class probabilities of a recording's windows or calls, some at a time."""
        first = self._part_ends[row - 1] if row else 0
        rows = np.arange(first, self._part_ends[row])
        for batch in self._executable.iterate_batches(self._parts, rows):
            (values,) = self._executable.run(self._parts, batch)
            if self._steps:
                by_window = values.reshape(len(values), self._steps, -1)[:, self._warm_up :]
                new_steps = self.feed.hop // self._call_stride
                start = by_window[0, :-new_steps] if batch.rows[0] == first else by_window[0, :0]
                values = np.concatenate([start, *by_window[:, -new_steps:]])
            yield to_class_probabilities(values, self._activation)

    def find_events(self, track: ScoreTrack, min_score: float) -> list[Event]:
        """Return a track's events. One that pauses for under half a window goes on."""
        max_pause = _HOPS_PER_WINDOW // 2
        if self._steps:
            max_pause = self._steps // _HOPS_PER_STREAM_WINDOW // 2
        return find_events(track, min_score, max_pause)

    def list_events(self, row: int, min_score: float) -> list[Prediction]:
        """Return a recording's events with their times: in seconds for audio."""
        track = self.score(row)
        return [
            Prediction(
                self._names[event.class_index],
                event.score,
                start=self._get_time(row, event.start, len(track.scores)),
                end=self._get_time(row, event.stop, len(track.scores)),
            )
            for event in self.find_events(track, min_score)
        ]

    def _get_time(self, row: int, position: int, count: int) -> float:
        """Return the time at which one of a track's `count` scores takes over from the last."""
        feed = self.feed
        length = int(feed.frame_counts[row])
        if position in (0, count):
            return feed.get_time(row, length if position else 0)
        if self._steps:
            frame = position * self._call_stride
        else:  # A score belongs to the centre of the windows that it averages.
            frame = (feed.window + (2 * position - _SMOOTHED_WINDOWS) * feed.hop) // 2
        return feed.get_time(row, min(frame, length))
