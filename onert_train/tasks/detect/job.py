"""A detector and its data's boxes as one objective."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...circle.description import has_names, placeholders
from ...data.boxes.column import BoxColumn, BoxFeed
from ...data.columns import Column, Notify
from ...data.given import Data, contents_of, first_target, labels_of
from ...data.images import ImageColumn, image_layout
from ...data.names import as_numbers, class_names
from ...data.source import Feed, Field
from ...edits import changes
from ...edits.detectors import Detector, find_detector, own_operators
from ...errors import DataError, SettingsError
from ...kernels.arrays import Shape
from ...settings import Settings, TaskName, flag, off_default
from ...state import ModelState
from ..endings import Squash
from ..metrics import Review
from ..naming import classes_needed, listing, name_classes, places_of, unfitting_labels
from ..objective import Found, Habit, Job, Objective, Output, Situation, target_field
from .decoding import Decoder
from .loss import DetectionLoss
from .precision import AveragePrecision, MissedObjects

_MOST_DETECTIONS = 100


@dataclass(frozen=True, eq=False, kw_only=True)
class Detection(Objective):
    job: ClassVar[TaskName] = "detect"
    habit = Habit(samples=6000, batch_size=8, augments=True, worth=8)

    precision: AveragePrecision
    named: int  # The output that has the class names.

    def feed(self, field: Field, column: Column) -> Feed:
        if not isinstance(column, BoxColumn):
            raise DataError(f"{column.origin} has no boxes")
        return BoxFeed(column, as_numbers(column.labels, self.class_names).whole())

    def learned_names(self) -> Mapping[int, Sequence[str]]:
        return {self.named: self.class_names}

    def reviews(self) -> Sequence[Review]:
        return [MissedObjects(self.precision, self.class_names)]


def decoder_of(
    state: ModelState, detector: Detector, picture: Shape, squash: Squash | None
) -> Decoder:
    """`squash` is what the scores end in. Without one, the app or the operator gets logits."""
    layout, grid = image_layout(picture), state.graph.tensors[detector.scores].quantization
    step = float(grid.scale[0]) if grid and squash else 0
    return Decoder(detector, squash or "logistic", layout[0][:2] if layout else (1, 1), step)


def _claim(state: ModelState, data: Data, settings: Settings) -> Sequence[int]:
    column, detector = first_target(data), find_detector(state)
    if not isinstance(column, BoxColumn):
        has_pictures = any(isinstance(own, ImageColumn) for _, own in contents_of(data).inputs)
        if settings.task == "detect" or (detector and has_pictures and not settings.loss_at):
            raise DataError(
                "a detector needs --data with boxes: a folder of pictures with Pascal VOC's XML "
                "files, COCO's JSON or YOLO's text files"
            )
        return ()
    if not detector:
        raise DataError(
            f"{column.origin} has boxes, but {state.name} is no detector of a known form: an SSD "
            "with its post-processing operator, one with MediaPipe's anchors in its metadata, or a "
            "YOLOv8 with one output of boxes and classes"
        )
    if unfit := off_default(settings, ("loss", "loss_at", "ignore_label", "add_classes", "state")):
        raise SettingsError(f"{flag(unfit[0])} does not go with boxes as targets")
    return [detector.boxes, detector.scores]


def _with_classes(state: ModelState, data: Data, settings: Settings, notify: Notify) -> ModelState:
    column, wanted = first_target(data), settings.num_classes
    assert isinstance(column, BoxColumn)
    if wanted == "auto":
        wanted = len(labels_of(data) or column.classes) or classes_needed(
            class_names(column.labels)
        )
        notify(f"The new heads have {wanted} class{'es' * (wanted > 1)}.")
    state = changes.with_new_head(state, None, int(wanted), settings.seed) if wanted else state
    detector = find_detector(state)
    assert detector is not None
    room = detector.suppression.most
    if not detector.post_process or column.most <= room or room >= _MOST_DETECTIONS:
        return state
    problem = f"A picture has {column.most} objects, but the model gives at most {room}"
    if not state.has_untrained_head:
        notify(f"Warning: {problem[0].lower()}{problem[1:]}; a new head would raise that.")
        return state
    room = min(_MOST_DETECTIONS, 10 * math.ceil(1.5 * column.most / 10))
    notify(f"{problem}. The written one gives {room}, so its outputs are that long.")
    return changes.with_room_for(state, detector.post_process, room)


def _names(column: BoxColumn, detector: Detector, situation: Situation) -> list[str]:
    count, given, own = detector.classes, situation.labels, situation.state.labels(detector.named)
    if given and len(given) != count:
        raise unfitting_labels(given, [count])
    if not has_names(own) and len(column.classes) == count:
        own = list(column.classes)
    found, known = class_names(column.labels), given or own[:count] or placeholders(count)
    places = places_of(found, known)
    strangers = [name for name in found if name not in places]
    if strangers and len(found) != count and not given:
        raise DataError(
            f"{column.origin} has classes that the model lacks ({listing(strangers)}); give "
            f"--num-classes auto for new heads, or name the model's {count} with --labels FILE"
        )
    return name_classes(column.labels, given or own[:count], count, bool(given), situation.notify)


def _recognise(outputs: Sequence[Output], situation: Situation) -> Sequence[Found]:
    state, (column,), (picture, *_) = situation.state, situation.targets, situation.inputs.values()
    detector = find_detector(state)
    assert detector is not None and isinstance(column, BoxColumn)
    situation.notify(f"The model is {detector.form}, and the boxes are in {column.form}'s form.")
    decoder = decoder_of(state, detector, picture.shape, outputs[1].ending.squash)
    heads, fixed = own_operators(state.graph, detector)
    objective = Detection(
        name="detections",
        ports=[output.port for output in outputs],
        fields=[field := target_field(outputs[0].port)],
        loss=DetectionLoss(decoder),
        evaluation_metrics=[precision := AveragePrecision(decoder)],
        class_names=tuple(_names(column, detector, situation)),
        heads=heads,
        fixed=fixed,
        precision=precision,
        named=detector.named,
    )
    return [(objective, {field: objective.feed(field, column)})]


JOB = Job(_claim, _recognise, _with_classes)
