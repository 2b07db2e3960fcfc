"""Figures of written files in LiteRT and onert, with the data read without onert-train's help."""

import contextlib
import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

Truth = tuple[Path, list[tuple[int, list[float]]]]  # A picture, its classes and COCO's boxes.


def runner(path: Path) -> tuple[Callable[[np.ndarray], list[np.ndarray]], tuple[int, ...]]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,) = interpreter.get_input_details()

    def run(x: np.ndarray) -> list[np.ndarray]:
        interpreter.set_tensor(given["index"], x.astype(given["dtype"]).reshape(given["shape"]))
        interpreter.invoke()
        return [interpreter.get_tensor(y["index"])[0] for y in interpreter.get_output_details()]

    return run, tuple(given["shape"])


def pixels(path: Path, shape: Sequence[int]) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    return np.asarray(image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR))


def voc_truths(root: Path, part: str, names: Sequence[str]) -> list[Truth]:
    truths = []
    for stem in (root / f"ImageSets/Main/{part}.txt").read_text().split():
        boxes = []
        for item in ElementTree.parse(root / f"Annotations/{stem}.xml").findall("object"):
            sides = "xmin", "ymin", "xmax", "ymax"
            x, y, right, bottom = (float(item.findtext(f"bndbox/{side}")) for side in sides)
            if right > x and bottom > y:
                boxes.append((names.index(item.findtext("name")), [x, y, right - x, bottom - y]))
        truths.append((root / f"JPEGImages/{stem}.jpg", boxes))
    return truths


def yolo_truths(root: Path, part: str) -> list[Truth]:
    truths = []
    for path in sorted((root / "images" / part).iterdir()):
        rows = np.loadtxt(root / "labels" / part / f"{path.stem}.txt", ndmin=2)
        boxes = np.c_[rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 3:]] * (Image.open(path).size * 2)
        truths.append((path, list(zip(map(int, rows[:, 0]), boxes.tolist(), strict=True))))
    return truths


def coco_scores(truths: Sequence[Truth], found: Sequence[Sequence[tuple]]) -> tuple[float, float]:
    """pycocotools's AP50 and mAP, for each picture's classes, scores and boxes."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    boxes = [
        {"image_id": i, "category_id": c, "bbox": b, "area": b[2] * b[3], "iscrowd": bool(crowd)}
        for i, (_, own) in enumerate(truths)
        for c, b, *crowd in own
    ]
    results = [
        {"image_id": i, "category_id": c, "score": score, "bbox": box}
        for i, own in enumerate(found)
        for c, score, box in own
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        data = COCO()
        data.dataset = {
            "info": {},
            "images": [{"id": i} for i in range(len(truths))],
            "categories": [{"id": c} for c in {box["category_id"] for box in boxes}],
            "annotations": [box | {"id": i} for i, box in enumerate(boxes, 1)],
        }
        data.createIndex()
        evaluation = COCOeval(data, data.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[1]), float(evaluation.stats[0])


def _of_ssd(outputs: Sequence[np.ndarray]) -> list[tuple]:
    boxes, classes, scores, count = outputs
    sized = np.c_[boxes[:, 1::-1], boxes[:, :1:-1] - boxes[:, 1::-1]]
    return list(zip(map(int, classes), scores.tolist(), sized, strict=True))[: int(count)]


def _of_yolo(outputs: Sequence[np.ndarray]) -> list[tuple]:
    from pycocotools.mask import iou

    rows, kept = outputs[0].T.astype(float), []
    boxes = np.c_[rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]
    for index, scores in enumerate(rows[:, 4:].T):
        own = []
        for i in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0.005)]:
            if not own or iou(boxes[own], boxes[[i]], [0]).max() <= 0.5:
                own.append(i)
        kept += [(index, scores[i], boxes[i]) for i in own]
    return sorted(kept, key=lambda found: -found[1])[:100]


def detector_scores(model: Path, truths: Sequence[Truth]) -> tuple[float, float]:
    (run, shape), found = runner(model), []
    for path, _ in truths:
        outputs, size = run(pixels(path, shape)), Image.open(path).size
        own = (_of_ssd if outputs[1:] else _of_yolo)(outputs)
        found.append([(c, score, (box * (size * 2)).tolist()) for c, score, box in own])
    return coco_scores(truths, found)


def mean_iou(model: Path, root: Path, greys: Sequence[int], mean: float, std: float) -> float:
    """At the masks' own size."""
    (run, shape), counts = runner(model), np.zeros((len(greys), len(greys)))
    for path in sorted((root / "images").iterdir()):
        mask = Image.open(root / f"masks/{path.stem}.png")
        (y,) = run((pixels(path, shape) - mean) / std)
        classes = (y.argmax(-1) if y.shape[-1] > 1 else y[..., 0] > 0.5).astype(np.uint8)
        found = Image.fromarray(classes).resize(mask.size, Image.Resampling.NEAREST)
        truth = abs(np.asarray(mask, int)[..., None] - greys).argmin(-1)
        np.add.at(counts, (truth, np.asarray(found)), 1)
    return float(np.mean(counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())))


def sound_accuracy(model: Path, root: Path, names: Sequence[str]) -> float:
    import soundfile

    (run, (window,)), right = runner(model), []
    for path in sorted(root.glob("*/*")):
        sound = soundfile.read(path)[0]
        windows = sound[: len(sound) // window * window].reshape(-1, window)
        right.append(names[np.mean([run(w)[0] for w in windows], 0).argmax()] == path.parent.name)
    return float(np.mean(right))


def encoder_of(tokenizer: Path):
    import tokenizers

    encoder = tokenizers.Tokenizer.from_file(str(tokenizer))
    return encoder.compile() if hasattr(encoder, "compile") else encoder


def text_accuracy(model: Path, table: Path, tokenizer: Path, names: Sequence[str]) -> float:
    import onert

    session, right = onert.infer.session(str(model)), []
    length, encoder = session.get_inputs_tensorinfo()[0].dims[1], encoder_of(tokenizer)
    with table.open(newline="") as file:
        for text, label in list(csv.reader(file))[1:]:
            encoded = encoder.encode(text)
            *ids, last = list(encoded.ids)[: sum(encoded.attention_mask)]
            ids = np.pad([*ids[: length - 1], last], (0, length))[None, :length].astype(np.int32)
            inputs = [ids, np.sign(ids)]
            right.append(names[np.argmax(session.infer(inputs)[0])] == label)
    return float(np.mean(right))
