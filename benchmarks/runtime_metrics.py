"""Metrics of a model file in MediaPipe, Ultralytics and LiteRT-LM, computed from raw files.

Each runtime does its own preprocessing. Nothing here uses onert-train.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import litert_lm
import mediapipe
import numpy as np
import soundfile
from mediapipe.tasks.python import audio, text, vision
from mediapipe.tasks.python.components.containers import AudioData
from PIL import Image
from ultralytics import YOLO

from .reference_metrics import (
    MAX_DETECTIONS,
    AnnotatedImage,
    compute_coco_metrics,
    compute_mean_iou,
)

MEDIAPIPE_MIN_SCORE = 0.005
ULTRALYTICS_MIN_SCORE = 0.001  # As in its `val` mode.


def _create_task(task_type: Any, options_type: type, model: Path, **options: object) -> Any:
    base_options = mediapipe.tasks.BaseOptions(model_asset_buffer=model.read_bytes())
    return task_type.create_from_options(options_type(base_options, **options))


def _read_image(path: Path) -> mediapipe.Image:
    return mediapipe.Image(mediapipe.ImageFormat.SRGB, np.asarray(Image.open(path).convert("RGB")))


def _get_best_class(result: Any) -> str:
    return result.classifications[0].categories[0].category_name


def image_accuracy_in_mediapipe(model: Path, root: Path) -> float:
    task = _create_task(vision.ImageClassifier, vision.ImageClassifierOptions, model)
    is_correct = [
        _get_best_class(task.classify(_read_image(path))) == path.parent.name
        for path in sorted(root.glob("*/*"))
    ]
    return float(np.mean(is_correct))


def audio_accuracy_in_mediapipe(model: Path, root: Path) -> float:
    """Return the accuracy, with each clip's scores summed over its windows.

    The last window is left out, because the clips end early in it.
    """
    task = _create_task(audio.AudioClassifier, audio.AudioClassifierOptions, model)
    is_correct = []
    for path in sorted(root.glob("*/*")):
        waveform, sample_rate = soundfile.read(path, dtype="float32")
        scores = Counter()
        for window in task.classify(AudioData.create_from_array(waveform, sample_rate))[:-1]:
            scores.update({c.category_name: c.score for c in window.classifications[0].categories})
        is_correct.append(max(scores, key=scores.get) == path.parent.name)
    return float(np.mean(is_correct))


def text_accuracy_in_mediapipe(model: Path, texts: Sequence[tuple[str, str]]) -> float:
    task = _create_task(text.TextClassifier, text.TextClassifierOptions, model)
    is_correct = [_get_best_class(task.classify(sentence)) == label for sentence, label in texts]
    return float(np.mean(is_correct))


def mean_iou_in_mediapipe(model: Path, root: Path, class_greys: Sequence[int]) -> float:
    task = _create_task(vision.ImageSegmenter, vision.ImageSegmenterOptions, model)

    def segment(path: Path) -> np.ndarray:
        masks = task.segment(_read_image(path)).confidence_masks
        scores = np.array([np.squeeze(mask.numpy_view()) for mask in masks])
        return scores.argmax(0) if len(scores) > 1 else scores[0] > 0.5

    return compute_mean_iou(segment, root, class_greys)


def coco_metrics_in_mediapipe(
    model: Path, images: Sequence[AnnotatedImage], class_names: Sequence[str]
) -> tuple[float, float]:
    """Return the AP50 and mAP."""
    options = {"max_results": MAX_DETECTIONS, "score_threshold": MEDIAPIPE_MIN_SCORE}
    task = _create_task(vision.ObjectDetector, vision.ObjectDetectorOptions, model, **options)
    detections = []
    for path, _ in images:
        detections.append([])
        for detection in task.detect(_read_image(path)).detections:
            category = detection.categories[0]
            box = detection.bounding_box
            label = class_names.index(category.category_name)
            xywh = [box.origin_x, box.origin_y, box.width, box.height]
            detections[-1].append((label, category.score, xywh))
    return compute_coco_metrics(images, detections)


def image_accuracy_in_ultralytics(model: Path, root: Path) -> float:
    classifier = YOLO(model, task="classify")
    is_correct = []
    for path in sorted(root.glob("*/*")):
        (result,) = classifier.predict(path, verbose=False)
        is_correct.append(result.names[result.probs.top1] == path.parent.name)
    return float(np.mean(is_correct))


def coco_metrics_in_ultralytics(
    model: Path, images: Sequence[AnnotatedImage], size: int
) -> tuple[float, float]:
    """Return the AP50 and mAP. `size` is the side of the model's input."""
    detector = YOLO(model, task="detect")
    detections = []
    for path, _ in images:
        (result,) = detector.predict(path, imgsz=size, conf=ULTRALYTICS_MIN_SCORE, verbose=False)
        detections.append(
            [
                (int(label), score, [left, top, right - left, bottom - top])
                for left, top, right, bottom, score, label in result.boxes.data.tolist()
            ]
        )
    return compute_coco_metrics(images, detections)


def answer_loss_in_litert_lm(
    model: Path, chats: Sequence[tuple[str, str]], stop_token: str
) -> float:
    """Return the mean cross-entropy of the answers, after prompts that LiteRT-LM renders."""
    engine = litert_lm.Engine(str(model), cache_dir=":nocache")
    log_probabilities = []
    for prompt, answer in chats:
        with engine.create_conversation() as conversation:
            rendered = conversation.render_message_to_string(prompt)
        with engine.create_session(apply_prompt_template=False) as session:
            session.run_prefill([rendered])
            scores = session.run_text_scoring([answer + stop_token], store_token_lengths=True)
        log_probabilities += scores.token_scores[0]
    return -float(np.mean(log_probabilities))
