"""Reference metrics of exported models, computed in LiteRT or onert.

Nothing here uses onert-train, not even to read the data, so the results are an independent check.
"""

import contextlib
import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

# A box is [left, top, width, height], as in COCO.
AnnotatedImage = tuple[Path, list[tuple[int, list[float]]]]  # Each object is a class and a box.
Detection = tuple[int, float, Any]  # A class, a score and a box.
Predictor = Callable[[np.ndarray], list[np.ndarray]]

YOLO_MIN_SCORE = 0.005
YOLO_MAX_IOU = 0.5
MAX_DETECTIONS = 100


def load_in_litert(path: Path) -> tuple[Predictor, tuple[int, ...]]:
    """Return a function from one sample to the model's outputs, and the input's shape."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (detail,) = interpreter.get_input_details()

    def predict(x: np.ndarray) -> list[np.ndarray]:
        interpreter.set_tensor(detail["index"], x.astype(detail["dtype"]).reshape(detail["shape"]))
        interpreter.invoke()
        return [interpreter.get_tensor(y["index"])[0] for y in interpreter.get_output_details()]

    return predict, tuple(detail["shape"])


def count_float_tensors(content: bytes) -> int:
    from ai_edge_litert.interpreter import Interpreter

    details = Interpreter(model_content=content).get_tensor_details()
    return sum(np.issubdtype(detail["dtype"], np.floating) for detail in details)


def read_image(path: Path, shape: Sequence[int]) -> np.ndarray:
    """Read an image as RGB, resized for an input of this NHWC shape."""
    return resize_bilinear(np.asarray(Image.open(path).convert("RGB")), shape[1], shape[2])


def resize_bilinear(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize an image without antialiasing, as OpenCV and Android do."""
    values = pixels.astype(float)
    for axis, size in enumerate((height, width)):
        length = values.shape[axis]
        centres = ((np.arange(size) + 0.5) * length / size - 0.5).clip(0, length - 1)
        weights = np.maximum(0, 1 - abs(centres[:, None] - np.arange(length)))
        values = np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)
    return np.rint(values).astype(np.uint8)


def read_voc(root: Path, split: str, class_names: Sequence[str]) -> list[AnnotatedImage]:
    images = []
    for stem in (root / f"ImageSets/Main/{split}.txt").read_text().split():
        objects = []
        for item in ElementTree.parse(root / f"Annotations/{stem}.xml").findall("object"):
            edges = "xmin", "ymin", "xmax", "ymax"
            left, top, right, bottom = (float(item.findtext(f"bndbox/{edge}")) for edge in edges)
            if right > left and bottom > top:
                label = class_names.index(item.findtext("name"))
                objects.append((label, [left, top, right - left, bottom - top]))
        images.append((root / f"JPEGImages/{stem}.jpg", objects))
    return images


def read_yolo(root: Path, split: str) -> list[AnnotatedImage]:
    images = []
    for path in sorted((root / "images" / split).iterdir()):
        rows = np.loadtxt(root / "labels" / split / f"{path.stem}.txt", ndmin=2)
        centres = rows[:, 1:3]
        sizes = rows[:, 3:]
        boxes = np.c_[centres - sizes / 2, sizes] * np.tile(Image.open(path).size, 2)
        images.append((path, list(zip(map(int, rows[:, 0]), boxes.tolist(), strict=True))))
    return images


def compute_coco_metrics(
    images: Sequence[AnnotatedImage], detections: Sequence[Sequence[Detection]]
) -> tuple[float, float]:
    """Return pycocotools's AP50 and mAP. An object with a third item is a crowd."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    annotations = []
    for image_id, (_, objects) in enumerate(images):
        for label, box, *crowd in objects:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label,
                    "bbox": box,
                    "area": box[2] * box[3],
                    "iscrowd": bool(crowd),
                }
            )
    results = [
        {"image_id": image_id, "category_id": label, "score": score, "bbox": box}
        for image_id, image_detections in enumerate(detections)
        for label, score, box in image_detections
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": image_id} for image_id in range(len(images))],
            "categories": [{"id": label} for label in {a["category_id"] for a in annotations}],
            "annotations": annotations,
        }
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    mean_ap, ap50 = evaluation.stats[:2]
    return float(ap50), float(mean_ap)


def decode_ssd(outputs: Sequence[np.ndarray]) -> list[Detection]:
    """Return the detections of TFLite_Detection_PostProcess, with boxes from 0 to 1."""
    corners, labels, scores, count = outputs
    top, left, bottom, right = corners.T
    boxes = np.c_[left, top, right - left, bottom - top]
    return list(zip(map(int, labels), scores.tolist(), boxes, strict=True))[: int(count)]


def decode_yolo(outputs: Sequence[np.ndarray]) -> list[Detection]:
    """Return a YOLO's detections after non-maximum suppression within each class."""
    from pycocotools.mask import iou

    rows = outputs[0].T.astype(float)
    centres = rows[:, :2]
    sizes = rows[:, 2:4]
    boxes = np.c_[centres - sizes / 2, sizes]
    detections = []
    for label, scores in enumerate(rows[:, 4:].T):
        selected = []
        num_candidates = np.count_nonzero(scores > YOLO_MIN_SCORE)
        for i in np.argsort(-scores, kind="stable")[:num_candidates]:
            if not selected or iou(boxes[selected], boxes[[i]], [0]).max() <= YOLO_MAX_IOU:
                selected.append(i)
        detections += [(label, scores[i], boxes[i]) for i in selected]
    return sorted(detections, key=lambda detection: -detection[1])[:MAX_DETECTIONS]


def letterbox(path: Path, size: int) -> np.ndarray:
    """Return an image as Ultralytics fits it to a square input: scaled, and centred on grey."""
    image = Image.open(path).convert("RGB")
    width, height = (round(side * size / max(image.size)) for side in image.size)
    top, left = (size - height) // 2, (size - width) // 2
    canvas = np.full((size, size, 3), 114, np.uint8)
    canvas[top : top + height, left : left + width] = resize_bilinear(
        np.asarray(image), height, width
    )
    return canvas


def evaluate_detector(
    model: Path, images: Sequence[AnnotatedImage], is_yolo: bool = False
) -> tuple[float, float]:
    """Return the AP50 and mAP of an SSD or a YOLO in LiteRT."""
    predict, shape = load_in_litert(model)
    detections = []
    for path, _ in images:
        image_size = Image.open(path).size
        if is_yolo:
            scale = max(image_size)
            offset = np.r_[scale - np.array(image_size), 0, 0] / 2
            decoded = decode_yolo(predict(letterbox(path, shape[1])))
        else:
            scale, offset = np.tile(image_size, 2), 0
            decoded = decode_ssd(predict(read_image(path, shape)))
        detections.append(
            [(label, score, (box * scale - offset).tolist()) for label, score, box in decoded]
        )
    return compute_coco_metrics(images, detections)


def mean_iou(model: Path, root: Path, class_greys: Sequence[int], mean: float, std: float) -> float:
    """Return a segmenter's mean IoU in LiteRT, at the resolution of the masks.

    `class_greys` has each class's grey level in the masks. `mean` and `std` scale the input.
    """
    predict, shape = load_in_litert(model)

    def segment(path: Path) -> np.ndarray:
        (scores,) = predict((read_image(path, shape) - mean) / std)
        return scores.argmax(-1) if scores.shape[-1] > 1 else scores[..., 0] > 0.5

    return compute_mean_iou(segment, root, class_greys)


def compute_mean_iou(
    segment: Callable[[Path], np.ndarray], root: Path, class_greys: Sequence[int]
) -> float:
    """Return the mean IoU of a function from an image file to each pixel's class."""
    confusion = np.zeros((len(class_greys), len(class_greys)))
    for path in sorted((root / "images").iterdir()):
        mask = Image.open(root / f"masks/{path.stem}.png")
        predicted = Image.fromarray(segment(path).astype(np.uint8))
        predicted = predicted.resize(mask.size, Image.Resampling.NEAREST)
        expected = abs(np.asarray(mask, int)[..., None] - class_greys).argmin(-1)
        np.add.at(confusion, (expected, np.asarray(predicted)), 1)
    intersections = confusion.diagonal()
    unions = confusion.sum(0) + confusion.sum(1) - intersections
    return float(np.mean(intersections / unions))


def audio_accuracy(model: Path, root: Path, class_names: Sequence[str]) -> float:
    """Return the accuracy in LiteRT, with each clip's scores averaged over its whole windows."""
    import soundfile

    predict, (window_length,) = load_in_litert(model)
    is_correct = []
    for path in sorted(root.glob("*/*")):
        audio, _ = soundfile.read(path)
        windows = audio[: len(audio) // window_length * window_length].reshape(-1, window_length)
        scores = np.mean([predict(window)[0] for window in windows], 0)
        is_correct.append(class_names[scores.argmax()] == path.parent.name)
    return float(np.mean(is_correct))


def load_tokenizer(path: Path) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    # From version 1.0 on, a tokenizer must be compiled.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def text_accuracy(
    model: Path, table: Path, tokenizer_path: Path, class_names: Sequence[str]
) -> float:
    """Return the accuracy in onert of a model that takes token ids and an attention mask."""
    import onert

    session = onert.infer.session(str(model))
    length = session.get_inputs_tensorinfo()[0].dims[1]
    tokenizer = load_tokenizer(tokenizer_path)
    with table.open(newline="") as file:
        _header, *rows = csv.reader(file)
    is_correct = []
    for text, label in rows:
        encoding = tokenizer.encode(text)
        *tokens, separator = list(encoding.ids)[: sum(encoding.attention_mask)]
        padded = np.pad([*tokens[: length - 1], separator], (0, length))
        ids = padded[None, :length].astype(np.int32)
        attention_mask = np.sign(ids)
        logits = session.infer([ids, attention_mask])[0]
        is_correct.append(class_names[np.argmax(logits)] == label)
    return float(np.mean(is_correct))
