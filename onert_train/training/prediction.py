"""Forward passes over data without targets: the outputs, and what they say."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.boxes.column import BoxColumn
from ..data.columns import Column, FilesColumn
from ..data.given import Data, contents_of, first_target, held_out_part, labels_of, request_of
from ..data.masks import MaskColumn
from ..data.source import Pick, Source
from ..edits.detectors import find_detector
from ..kernels.arrays import Array
from ..runtime.executable import Executable
from ..settings import Settings
from ..state import ModelState
from ..tasks import answers
from ..tasks.answers import Predictions
from ..tasks.expecting import read_for
from ..tasks.inputs import infer_inputs
from ..tasks.language import job as language
from ..tasks.language.form import form_of
from ..tasks.language.reading import Reader
from ..tasks.language.samples import token_ids
from ..tasks.naming import with_added_classes
from ..tasks.objective import means
from ..tasks.task import source_of
from .cluster import Cluster
from .evaluation import allowance_for
from .results import Observer


def predict(
    state: ModelState,
    data: Data,
    settings: Settings,
    observer: Observer,
    min_score: float | None = None,
    most: int | None = None,
    masks: int | None = None,
) -> Predictions:
    """With `most`, it takes so many samples from all over the data.

    With `masks`, only so many samples keep theirs, and outputs that the answers stand for go.
    """
    read_for(state, data, settings)
    if language.claims(state, data, settings):
        return _logits(state, data, settings)
    outputs = state.outputs(settings.loss_at)
    detector = None if settings.loss_at else find_detector(state)
    wanted = [*outputs, *([detector.boxes, detector.scores] if detector else [])]
    _, ports, program, feeds = infer_inputs(state, wanted, data, observer.on_note)
    source, labels = source_of(feeds, data), with_added_classes(labels_of(data), state)
    source.inspect(observer.on_note)
    source = source.subset(np.array(answers.spread(len(source), most))) if most else source
    # A model may have no input but those that decide shapes.
    feed = max(source.inputs, key=lambda own: bool(own.column.texts), default=None)
    samples, reader = _names(feed.column, source.rows) if feed else [], None
    if feed:
        reader = answers.reader_for(
            state, detector, ports, program, feed, labels, settings, min_score
        )

    executable = Executable(state.graph, ports, source, allowance_for(settings, Cluster()))
    kept, done, said = ports.outputs[: len(outputs)], 0, list[list[answers.Answer]]()
    is_lean = masks is not None and reader is not None and reader.job != "classify"
    count, masked = 0 if is_lean else len(source), answers.spread(len(source), masks or 0)
    results = Predictions(np.empty((count, *port.sample_shape), port.dtype) for port in kept)
    for pick in executable.picks(source, source.rows):
        parts = zip(_outputs(executable, source, pick), ports.outputs, strict=True)
        found = [part.reshape(len(part), *port.sample_shape) for part, port in parts]
        for result, part in zip(results, found, strict=False):
            result[done : done + len(part)] = part[:count]
        if reader:
            said += map(reader.read, zip(*found, strict=True), pick.rows.tolist())
        for position in (i for i in range(done, len(said)) if masks and i not in masked):
            said[position] = [replace(answer, mask=None) for answer in said[position]]
        observer.on_progress("Predicting", done := done + len(pick.rows), len(source))
    results.samples, results.answers, results.job = samples, said, reader.job if reader else None
    return results


def sample_pictures(
    state: ModelState, data: Data, settings: Settings, most: int
) -> Predictions | None:
    """The model's boxes or masks for a few pictures, held out if any are."""
    if not isinstance(first_target(data), BoxColumn | MaskColumn):
        return None
    own, part = request_of(data), held_out_part(data, settings) or data
    pictures, truths = contents_of(part).inputs[0].column, first_target(part)
    shown = Data(pictures, input_mean=own.mean, input_std=own.std, labels=own.labels)
    found = predict(state, shown, settings, Observer(), most=most)
    if isinstance(truths, BoxColumn):
        rows = (pictures.paths.index(Path(sample)) for sample in found.samples)
        true = (answers.true_answers(truths, row, pictures.paths[row]) for row in rows)
        found.answers = [[*a, *b] for a, b in zip(found.answers, true, strict=True)]
    return found


def _names(column: Column, rows: Array) -> list[str]:
    if isinstance(column, FilesColumn):
        return list(map(column.locate, rows.tolist()))
    return [column.texts[row] for row in rows.tolist()] if column.texts else []


def _outputs(executable: Executable, source: Source, pick: Pick) -> list[Array]:
    """A long sample's are the mean over its parts or, in whole numbers, the most frequent."""
    if source.part_counts is None:
        return executable.run(source, pick)
    counts, results = source.part_counts[pick.rows], executable.run_in_parts(source.at(pick.rows))
    return [means(y, counts) if y.dtype.kind == "f" else _most_frequent(y, counts) for y in results]


def _most_frequent(parts: Array, counts: Array) -> Array:
    tallies = (
        np.unique(own, axis=0, return_counts=True)
        for own in np.split(parts, np.cumsum(counts)[:-1])
    )
    return np.stack([values[votes.argmax()] for values, votes in tallies])


def _logits(state: ModelState, data: Data, settings: Settings) -> Predictions:
    """Of a language model, at each position of each row of ids."""
    reader = Reader(state, form := form_of(state), settings)
    return Predictions([np.array([reader.all_logits(ids) for ids in token_ids(data, form)])])
