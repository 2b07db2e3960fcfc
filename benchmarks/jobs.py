"""Each job as one command with the default recipe, judged on held-out data in a real runtime."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from onert_train import load

from . import judges
from .models import ROOT, run_example

SSD, YOLO = "ssd_mobilenet_v1_coco_uint8.tflite", "openmv_yolov8n_192.tflite"


class Bench:
    def __init__(self, shared: Path, folder: Path, flags: list[str]) -> None:
        self.models, self.data = shared / "models/public", shared / "data"
        self.folder, self.flags = folder, flags

    def train(self, name: str, model: Path, data: Path, *flags: object) -> tuple[Path, str]:
        """The written file, and the run's time and own figures."""
        output, report = self.folder / f"{name}{model.suffix}", self.folder / f"{name}.json"
        command = [model, "--data", data, "--num-classes", "auto", "-o", output, "--report", report]
        command += ["--plot", self.folder / f"{name}.png", *flags, *self.flags]
        started = time.perf_counter()
        with (self.folder / f"{name}.log").open("w") as log:
            subprocess.run(
                [sys.executable, "-m", "onert_train", *map(str, command)], stdout=log, check=True
            )
        minutes, after = (
            (time.perf_counter() - started) / 60,
            json.loads(report.read_text())["after"],
        )
        figures = after.get("metrics") or {"accuracy": after["accuracy"]}
        return output, f"{minutes:.1f} | {', '.join(f'{k} {v:.3f}' for k, v in figures.items())}"

    def blood(self) -> str:
        root = self.data / "blood_cells_voc"
        model, run = self.train("blood", self.models / SSD, root)
        truths = {
            part: judges.voc_truths(root, part, load(model).labels) for part in ("val", "test")
        }
        scores = {part: judges.detector_scores(model, truths[part]) for part in truths}
        return f"{run} | " + "; ".join(f"{p}: {a:.3f}, {b:.3f}" for p, (a, b) in scores.items())

    def _tubes(self, name: str, file: str) -> str:
        model, run = self.train(name, self.models / file, root := self.data / "glue_tubes_yolo")
        ap50, mean = judges.detector_scores(model, judges.yolo_truths(root, "val"))
        return f"{run} | {ap50:.3f}, {mean:.3f}"

    def tubes_ssd(self) -> str:
        return self._tubes("tubes_ssd", SSD)

    def tubes_yolo(self) -> str:
        return self._tubes("tubes_yolo", YOLO)

    def cells_folder(self, name: str, recolour: Callable[[int], int]) -> Path:
        """Every fifth picture is held out."""
        source, root = self.data / "white_cells_masks", self.folder / name
        for i, path in enumerate(sorted((source / "images").iterdir())):
            part = root / ("train" if i % 5 else "val")
            for kind in "images", "masks":
                (part / kind).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, part / "images" / path.name)
            mask = Image.open(source / f"masks/{path.stem}.png")
            mask.point(recolour).save(part / f"masks/{path.stem}.png")
        return root

    def cells(self) -> str:
        root = self.cells_folder("cells", lambda grey: grey)
        model, run = self.train("cells", self.models / "deeplabv3_float.tflite", root)
        return f"{run} | {judges.mean_iou(model, root / 'val', [0, 128, 255], 127.5, 127.5):.3f}"

    def selfie(self) -> str:
        root = self.cells_folder("whole_cells", lambda grey: 255 * (grey > 63))
        file = self.models / "selfie_segmentation_landscape.tflite"
        model, run = self.train("selfie", file, root, "--input-range", "0..1")
        return f"{run} | {judges.mean_iou(model, root / 'val', [0, 255], 0, 255):.3f}"

    def sounds(self) -> str:
        model, run = self.train(
            "sounds", self.models / "yamnet.tflite", root := self.data / "esc10"
        )
        return f"{run} | {judges.sound_accuracy(model, root / 'val', load(model).labels):.3f}"

    def intents(self) -> str:
        file, tokenizer = self.folder / "minilm.circle", self.folder / "tokenizer.json"
        if not file.exists():
            run_example("minilm/export_model.py", file)
        root = self.data / "banking77"
        model, run = self.train("intents", file, root / "train.csv", "--tokenizer", tokenizer)
        accuracy = judges.text_accuracy(model, root / "test.csv", tokenizer, load(model).labels)
        return f"{run} | {accuracy:.3f}"


JOBS = ("blood", "tubes_ssd", "tubes_yolo", "cells", "selfie", "sounds", "intents")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the runs.")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the files")
    parser.add_argument("--keep", type=Path, help="a folder for the models, logs and plots")
    arguments, flags = parser.parse_known_args()
    print("| Job | Minutes | As printed | In the runtime |\n|---|--:|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.shared, arguments.keep or Path(folder), flags)
        for job in arguments.only:
            print(f"| {job} | {getattr(bench, job)()} |", flush=True)


if __name__ == "__main__":
    main()
