"""False accepts: how often a wake-word model triggers on audio that lacks its words."""

from dataclasses import replace

import numpy as np

from ..data.audio.waveforms import AudioColumn
from ..data.columns import NamedColumn
from ..data.dataset import Contents, Dataset, LazyContents
from ..tasks.base import TaskContext
from ..tasks.metrics.results import FalseAccepts
from ..training.results import Observer
from .timeline import Timeline

MIN_SCORES = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
MIN_LONG_SECONDS = 10
_MAX_WORD_SECONDS = 3  # A folder of such clips is more likely one class than a recording.
_SECONDS_PER_HOUR = 3600


def find_negative_audio(dataset: Dataset) -> AudioColumn | None:
    """Return audio that has no labels, or else the long recordings of its background classes."""
    clips = dataset.inputs[0].column if dataset.inputs else None
    if not isinstance(clips, AudioColumn):
        return None
    if not dataset.targets:
        return clips if max(clips.durations) > _MAX_WORD_SECONDS else None
    if clips.is_background is None:
        return None
    rows = np.flatnonzero(clips.is_background & (np.array(clips.durations) >= MIN_LONG_SECONDS))
    if not len(rows):
        return None
    return AudioColumn(clips.origin, [clips.paths[row] for row in rows.tolist()])


def measure_false_accepts(
    context: TaskContext, clips: AudioColumn, observer: Observer
) -> list[FalseAccepts]:
    """Return the number of events in these recordings at each of some thresholds."""
    contents = LazyContents(lambda: Contents([NamedColumn(None, clips)]))
    dataset = replace(context.dataset, contents=contents, explicit_validation=None)
    timeline = Timeline(replace(context, dataset=dataset))
    if not timeline.has_background:
        context.notifier.warn(
            "the model has no background class, so every answer counts as a false accept. Name "
            "that class 'other', or rename it here with --labels."
        )
    min_scores = sorted({*MIN_SCORES, context.min_score or MIN_SCORES[0]})
    counts = np.zeros(len(min_scores), int)
    for row in range(len(clips)):
        track = timeline.score(row)
        counts += [len(timeline.find_events(track, min_score)) for min_score in min_scores]
        observer.on_progress("Counting false accepts", row + 1, len(clips))
    hours = sum(clips.durations) / _SECONDS_PER_HOUR
    return [
        FalseAccepts(min_score=min_score, count=count, hours=hours, per_hour=count / hours)
        for min_score, count in zip(min_scores, counts.tolist(), strict=True)
    ]
