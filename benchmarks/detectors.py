"""Keypoint models, newer YOLOs and added classes on the glue tubes, measured in LiteRT.

The measurements use neither onert-train's readers nor its decoding.
"""

import argparse
import contextlib
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from . import reference_metrics as reference
from .common import add_shared_option, time_training

CROP_SIDE = 1.5
CONFIDENT = 0.5  # An old detection with this score must be kept,
MIN_SCORE = 0.3  # with at least this one.


class Case(NamedTuple):
    model: str
    form: str
    flags: tuple[str, ...]


KEYPOINTS = ("--num-classes", "auto", "--num-keypoints", "auto")
CASES = {
    "pose": Case("vision_models/yolo11n_pose_256_int8", "pose", KEYPOINTS),
    "movenet": Case("vision_models/movenet_lightning_int8", "movenet", KEYPOINTS),
    "hand": Case(
        "vision_models/hand_landmark_256_int8", "hand", (*KEYPOINTS, "--input-range=-1..1")
    ),
    "yolov5": Case("vision_models/sscma_yolov5_meter_int8", "v5", ("--num-classes", "auto")),
    "yolov5_float": Case("vision_models/sscma_yolov5_meter_float", "v5", ("--num-classes", "auto")),
    "yolo26": Case("vision_models/yolo26n_official_int8", "end-to-end", ("--num-classes", "auto")),
    "add_ssd": Case("models/public/ssd_mobilenet_v1_coco_uint8", "ssd", ("--add-classes",)),
    "add_yolo26": Case("vision_models/yolo26n_official_int8", "end-to-end", ("--add-classes",)),
}


def load_model(path: Path, low: float = 0, high: float = 1) -> tuple[Callable, int]:
    """Return a function from pixels to real outputs, and the input's side.

    A float or int8 input gets values from `low` to `high`.
    """
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (detail,) = interpreter.get_input_details()

    def run(pixels: np.ndarray) -> list[np.ndarray]:
        x = pixels if detail["dtype"] == np.uint8 else low + pixels / 255 * (high - low)
        if detail["dtype"] == np.int8:
            scale, zero_point = detail["quantization"]
            x = np.rint(x / scale + zero_point).clip(-128, 127)
        interpreter.set_tensor(detail["index"], x[None].astype(detail["dtype"]))
        interpreter.invoke()
        outputs = []
        for output in interpreter.get_output_details():
            scale, zero_point = output["quantization"]
            values = interpreter.get_tensor(output["index"])[0].astype(float)
            outputs.append((values - zero_point) * (scale or 1))
        return outputs

    return run, int(detail["shape"][1])


def make_detector(path: Path, form: str) -> Callable[[Path], list[tuple]]:
    """Return a function that gives each detection's class, score, COCO box and any keypoints."""
    run, side = load_model(path)

    def detect(image: Path) -> list[tuple]:
        size = np.array(Image.open(image).size)
        if form == "ssd":
            found = reference.decode_ssd(run(reference.read_image(image, (1, side, side))))
            return [(label, score, box * np.tile(size, 2), None) for label, score, box in found]
        (rows,) = run(reference.letterbox(image, side))
        scale = size.max()
        offset = (side - np.rint(size * side / scale)) // 2 * scale / side
        keypoints = None
        if form == "end-to-end":
            found = [(int(r[5]), r[4], np.r_[r[:2], r[2:4] - r[:2]]) for r in rows[:100]]
        elif form == "v5":
            columns = np.c_[rows[:, :4] / side, rows[:, 4:5] * rows[:, 5:] / 100**2].T
            found = reference.decode_yolo([columns])
        else:
            found = reference.decode_yolo([rows[:5]])
            keypoints = rows[5:].T.reshape(rows.shape[1], -1, 3)[..., :2] * scale - offset
            anchors = np.c_[rows[:2].T - rows[2:4].T / 2, rows[2:5].T]
        detections = []
        for label, score, box in found:
            points = None
            if keypoints is not None:
                points = keypoints[abs(anchors - np.r_[box, score]).sum(axis=1).argmin()]
            detections.append((label, score, box * scale - np.r_[offset, 0, 0], points))
        return detections

    return detect


def make_crop_model(path: Path, form: str) -> Callable[[Path, np.ndarray], np.ndarray]:
    """Return a function that gives the keypoints in a square crop around a COCO box."""
    run, side = load_model(path, -1, 1)

    def find_keypoints(image: Path, box: np.ndarray) -> np.ndarray:
        extent = round(CROP_SIDE * box[2:].max())
        start = np.rint(box[:2] + box[2:] / 2 - extent / 2)
        crop = Image.open(image).convert("RGB").crop((*start, *(start + extent)))
        output = run(reference.resize_bilinear(np.asarray(crop), side, side))[0].reshape(-1, 3)
        return start + extent * (output[:, 1::-1] if form == "movenet" else output[:, :2] / side)

    return find_keypoints


def measure_keypoints(path: Path, form: str, root: Path) -> str:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
    from pycocotools.mask import iou

    model = make_detector(path, form) if form == "pose" else make_crop_model(path, form)
    annotations, results, is_correct = [], [], []
    for number, image in enumerate(sorted((root / "images/val").iterdir())):
        size = np.array(Image.open(image).size)
        detections = model(image) if form == "pose" else []
        results += [(number, score, points) for _, score, _, points in detections]
        for row in np.loadtxt(root / "labels/val" / f"{image.stem}.txt", ndmin=2):
            box = np.r_[row[1:3] - row[3:5] / 2, row[3:5]] * np.tile(size, 2)
            true = row[5:].reshape(-1, 3) * (*size, 1)
            if form == "pose":
                image_id = number
                matches = (d[3] for d in detections if iou([d[2]], [box], [0]).item() >= 0.5)
                points = next(matches, np.inf)
            else:
                image_id = len(annotations)
                points = model(image, box)
                results.append((image_id, 1, points))
            distances = np.linalg.norm(points - true[:, :2], axis=1)
            is_correct += (distances <= np.linalg.norm(box[2:]) / 10).tolist()
            fields = {"bbox": box.tolist(), "area": box[2] * box[3], "num_keypoints": len(true)}
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 0}
            annotations.append(fields | ids | {"keypoints": true.ravel().tolist(), "iscrowd": 0})
    records = [
        {
            "image_id": i,
            "category_id": 0,
            "score": s,
            "keypoints": np.c_[p, p[:, 0]].ravel().tolist(),
        }
        for i, s, p in results
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        images = [{"id": i} for i in range(len(annotations))]
        coco.dataset = {
            "info": {},
            "images": images,
            "categories": [{"id": 0}],
            "annotations": annotations,
        }
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(records), "keypoints")
        evaluation.params.kpt_oks_sigmas = np.full(len(true), 1 / len(true))
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return f"pck {np.mean(is_correct):.3f}, oks_map {evaluation.stats[0]:.3f}"


def measure_boxes(path: Path, form: str, root: Path, label: int) -> str:
    detect = make_detector(path, form)
    images = reference.read_yolo(root, "val")
    detections = [
        [(0, score, box.tolist()) for found, score, box, _ in detect(image) if found == label]
        for image, _ in images
    ]
    return "ap50 {:.3f}, map {:.3f}".format(*reference.compute_coco_metrics(images, detections))


def measure_kept(old: Path, new: Path, form: str, images: list[Path]) -> str:
    """Return how many of the old model's confident detections the new one still makes."""
    from pycocotools.mask import iou

    detect_before, detect_after = make_detector(old, form), make_detector(new, form)
    is_kept = []
    for image in images:
        after = [detection for detection in detect_after(image) if detection[1] >= MIN_SCORE]
        for label, score, box, _ in detect_before(image):
            if score >= CONFIDENT:
                overlaps = (iou([d[2]], [box], [0]).item() for d in after if d[0] == label)
                is_kept.append(max(overlaps, default=0) >= 0.5)
    return f"kept {np.mean(is_kept):.3f} of {len(is_kept)}"


def measure(case: Case, path: Path, shared: Path) -> str:
    if "--num-keypoints" in case.flags:
        return measure_keypoints(path, case.form, shared / "data/glue_tubes_pose")
    tubes = shared / "data/glue_tubes_yolo"
    if "--add-classes" not in case.flags:
        return measure_boxes(path, case.form, tubes, 0)
    photos = sorted(shared.glob("data/grocery_fruit/val/*/*"))[::6]
    kept = measure_kept(shared / f"{case.model}.tflite", path, case.form, photos)
    return f"{measure_boxes(path, case.form, tubes, 90 if case.form == 'ssd' else 80)}; {kept}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    add_shared_option(parser)
    arguments = parser.parse_args()
    print("| Case | Minutes | As reported | In LiteRT |\n|---|--:|---|---|")
    for name in arguments.only:
        case = CASES[name]
        data = "glue_tubes_pose" if "--num-keypoints" in case.flags else "glue_tubes_yolo"
        with tempfile.TemporaryDirectory() as folder:
            output, report = Path(folder, "model.tflite"), Path(folder, "report.json")
            source = arguments.shared / f"{case.model}.tflite"
            flags = *case.flags, "--report", report
            seconds = time_training(source, arguments.shared / "data" / data, output, *flags)
            metrics = json.loads(report.read_text())["after"]["metrics"]
            reported = ", ".join(f"{key} {value:.3f}" for key, value in metrics.items())
            measured = measure(case, output, arguments.shared)
        print(f"| {name} | {seconds / 60:.1f} | {reported} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
