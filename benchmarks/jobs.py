"""Each task trained by one command with the defaults, then evaluated in LiteRT or onert."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from onert_train import load

from . import reference_metrics
from .common import add_shared_option, run_example, time_training

SSD = "ssd_mobilenet_v1_coco_uint8.tflite"
YOLO = "openmv_yolov8n_192.tflite"
DEEPLAB = "deeplabv3_float.tflite"
CELL_GREYS = [0, 128, 255]  # Each class's grey level in the masks of white blood cells.
CASES = ("blood", "tubes_ssd", "tubes_yolo", "cells", "selfie", "sounds", "intents")


def write_cell_masks(data: Path, root: Path, class_greys: list[int]) -> Path:
    """Copy the white blood cell dataset to `root`, with every fifth image held out.

    With two classes, the nucleus and the cytoplasm are merged.
    """
    source = data / "white_cells_masks"
    for index, path in enumerate(sorted((source / "images").iterdir())):
        split = root / ("val" if index % 5 == 0 else "train")
        for subfolder in "images", "masks":
            (split / subfolder).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, split / "images" / path.name)
        mask = Image.open(source / f"masks/{path.stem}.png")
        if len(class_greys) == 2:
            mask = mask.point(lambda grey: 255 if grey > 63 else 0)
        mask.save(split / f"masks/{path.stem}.png")
    return root


class TaskBenchmarks:
    """Has a method for each name in CASES, which trains a model and returns its table cells."""

    def __init__(self, shared: Path, folder: Path, extra_flags: list[str]) -> None:
        self.models = shared / "models/public"
        self.data = shared / "data"
        self.folder = folder
        self.extra_flags = extra_flags

    def train(self, name: str, model: Path, data: Path, *flags: object) -> tuple[Path, str]:
        """Return the trained file, and table cells with the run's minutes and reported metrics."""
        output = self.folder / f"{name}{model.suffix}"
        report = self.folder / f"{name}.json"
        plot = self.folder / f"{name}.png"
        flags = "--num-classes", "auto", "--report", report, "--plot", plot, *flags
        minutes = time_training(model, data, output, *flags, *self.extra_flags) / 60
        after = json.loads(report.read_text())["after"]
        metrics = after.get("metrics") or {"accuracy": after["accuracy"]}
        summary = ", ".join(f"{key} {value:.3f}" for key, value in metrics.items())
        return output, f"{minutes:.1f} | {summary}"

    def blood(self) -> str:
        root = self.data / "blood_cells_voc"
        model, reported = self.train("blood", self.models / SSD, root)
        results = []
        for split in "val", "test":
            images = reference_metrics.read_voc(root, split, load(model).labels)
            ap50, mean_ap = reference_metrics.evaluate_detector(model, images)
            results.append(f"{split}: {ap50:.3f}, {mean_ap:.3f}")
        return f"{reported} | {'; '.join(results)}"

    def _detect_tubes(self, name: str, model_name: str) -> str:
        root = self.data / "glue_tubes_yolo"
        model, reported = self.train(name, self.models / model_name, root)
        ap50, mean_ap = reference_metrics.evaluate_detector(
            model, reference_metrics.read_yolo(root, "val"), is_yolo=model_name == YOLO
        )
        return f"{reported} | {ap50:.3f}, {mean_ap:.3f}"

    def tubes_ssd(self) -> str:
        return self._detect_tubes("tubes_ssd", SSD)

    def tubes_yolo(self) -> str:
        return self._detect_tubes("tubes_yolo", YOLO)

    def cells(self) -> str:
        root = write_cell_masks(self.data, self.folder / "cells", CELL_GREYS)
        model, reported = self.train("cells", self.models / DEEPLAB, root)
        iou = reference_metrics.mean_iou(model, root / "val", CELL_GREYS, mean=127.5, std=127.5)
        return f"{reported} | {iou:.3f}"

    def selfie(self) -> str:
        root = write_cell_masks(self.data, self.folder / "whole_cells", [0, 255])
        source = self.models / "selfie_segmentation_landscape.tflite"
        model, reported = self.train("selfie", source, root, "--input-range", "0..1")
        iou = reference_metrics.mean_iou(model, root / "val", [0, 255], mean=0, std=255)
        return f"{reported} | {iou:.3f}"

    def sounds(self) -> str:
        root = self.data / "esc10"
        model, reported = self.train("sounds", self.models / "yamnet.tflite", root)
        accuracy = reference_metrics.audio_accuracy(model, root / "val", load(model).labels)
        return f"{reported} | {accuracy:.3f}"

    def intents(self) -> str:
        source = self.folder / "minilm.circle"
        tokenizer = self.folder / "tokenizer.json"
        if not source.exists():
            run_example("minilm/export_model.py", source)
        root = self.data / "banking77"
        model, reported = self.train(
            "intents", source, root / "train.csv", "--tokenizer", tokenizer
        )
        accuracy = reference_metrics.text_accuracy(
            model, root / "test.csv", tokenizer, load(model).labels
        )
        return f"{reported} | {accuracy:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the runs.")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    add_shared_option(parser)
    parser.add_argument("--keep", type=Path, help="a folder for the models, logs and plots")
    arguments, flags = parser.parse_known_args()
    print("| Case | Minutes | As reported | In the runtime |\n|---|--:|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        benchmarks = TaskBenchmarks(arguments.shared, arguments.keep or Path(folder), flags)
        for case in arguments.only:
            print(f"| {case} | {getattr(benchmarks, case)()} |", flush=True)


if __name__ == "__main__":
    main()
