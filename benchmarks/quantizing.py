"""Quantizing, and winning back what it lost. LiteRT judges, on held-out samples."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from examples.mobilenetv2.prepare_data import CLASSES, SOURCE, read_part, write_pictures
from onert_train import Data, GraphBuilder, Settings, TensorInfo, load
from onert_train.edits.twins import layers_of
from onert_train.model import state_of

from . import judges
from .jobs import Bench
from .models import ROOT
from .pairs import Maker

MOBILENETS = {
    "v1": "mobilenet_v1_0.25_224_1_metadata_1.tflite",
    "v2": "mobilenet_v2_1.0_224_quant.tflite",
}
QUANTIZED = "pretrainedResnet_quant", "kws_ref", "str_ww_ref", "mobilenet_v2_1.0_224_quant"
PARTS = {  # Of Fashion-MNIST.
    "labelled": ("train", slice(1000)),
    "unlabelled": ("train", slice(1000, 2000)),
    "test": ("t10k", slice(2000)),
}


def per_tensor_twin(source: Path, samples: np.ndarray, target: Path) -> None:
    """As TensorFlow's converter made them before it had a scale for each channel."""
    from tensorflow.lite.python.convert import mlir_quantize
    from tensorflow.lite.python.optimize.calibrator import Calibrator

    calibrated = Calibrator(source.read_bytes()).calibrate(lambda: ([x[None]] for x in samples))
    target.write_bytes(mlir_quantize(calibrated, disable_per_channel=True))


def as_codes(images: np.ndarray, port: TensorInfo) -> np.ndarray:
    """Stretched to the input's shape, and over its codes."""
    height, width, *rest = (size for size in port.shape if size > 1)
    images = images[:, np.arange(height) * 28 // height][:, :, np.arange(width) * 28 // width]
    codes = images[..., None].repeat(rest or 1, 3).astype(int) + np.iinfo(port.dtype).min
    return codes.astype(port.dtype).reshape(-1, *port.shape[1:])


def with_mean(source: Path, target: Path) -> None:
    """The MobileNet with Mean for its AveragePool2D, which litert-tunner cannot load."""
    graph, b = state_of(load(source)).graph, GraphBuilder()
    x = b.input((1, 224, 224, 3))
    *body, head = layers_of(graph)
    for layer in body:
        constants = (graph.tensors[index].data for index in (layer.weights, layer.bias))
        x = b.op(layer.operation.kind, x, *constants, **layer.operation.options)
    weights, bias = graph.tensors[head.weights].data[:, 0, 0], graph.tensors[head.bias].data
    logits = b.op("FULLY_CONNECTED", b.op("MEAN", x, [1, 2]), weights, bias)
    b.build(b.op("SOFTMAX", logits), format="tflite").save(target)


class Material:
    def __init__(self, shared: Path, folder: Path, flags: list[str]) -> None:
        self.shared, self.folder, self.flags = shared, folder, flags

    def pictures(self, name: str) -> Path:
        if not (path := self.folder / name).exists():
            part, rows = PARTS[name]
            images, labels = (side[rows] for side in read_part(SOURCE, part, rows.stop))
            write_pictures(path, images, labels * (name != "unlabelled"))
        return path / CLASSES[0] if name == "unlabelled" else path

    def inputs(self, name: str, count: int | None = None) -> np.ndarray:
        paths = sorted(self.pictures(name).rglob("*.png"), key=lambda path: path.name)[:count]
        return np.float32([judges.pixels(path, (1, 224, 224)) for path in paths]) / 127.5 - 1

    def tuned(self, name: str) -> Path:
        if not (path := self.folder / f"{name}.tflite").exists():
            (model := load(self.shared / "models/public" / MOBILENETS[name])).dequantize()
            data = Data.open(self.pictures("labelled"), input_range="-1..1")
            model.fit(data, Settings(num_classes="auto", epochs=3 if name == "v1" else 1))
            model.save(path)
        return path

    def twin(self, name: str) -> Path:
        if not (path := self.folder / f"{name}_per_tensor.tflite").exists():
            per_tensor_twin(self.tuned(name), self.inputs("labelled", 200), path)
        return path

    def accuracy(self, model: Path, names: list[str]) -> str:
        (run, shape), paths = judges.runner(model), list(self.pictures("test").glob("*/*"))
        found = (run(judges.pixels(path, shape) / 127.5 - 1)[0].argmax() for path in paths)
        return (
            f"{np.mean([names[i] == p.parent.name for i, p in zip(found, paths, strict=True)]):.1%}"
        )

    def train(self, name: str, model: Path, data: Path, *flags: object) -> tuple[Path, str]:
        output, started = self.folder / f"{name}.tflite", time.perf_counter()
        command = [sys.executable, "-m", "onert_train", model, "--data", data, "-o", output]
        with output.with_suffix(".log").open("w") as log:
            subprocess.run(list(map(str, [*command, *flags, *self.flags])), stdout=log, check=True)
        return output, f"{time.perf_counter() - started:.0f} s"

    def per_tensor(self) -> str:
        teacher, twin = self.tuned("v1"), self.twin("v1")
        flags = "--teacher", teacher, "--epochs", 10
        taught, seconds = self.train("taught", twin, self.pictures("unlabelled"), *flags)
        figures = [self.accuracy(m, load(teacher).labels) for m in (teacher, twin, taught)]
        return f"float {figures[0]}, per tensor {figures[1]}, taught {figures[2]} in {seconds}"

    def per_tensor_labels(self) -> str:
        (names := self.folder / "names.txt").write_text("\n".join(load(self.tuned("v1")).labels))
        flags = "--labels", names, "--input-range", "-1..1"
        model, seconds = self.train("labels", self.twin("v1"), self.pictures("labelled"), *flags)
        return f"{self.accuracy(model, names.read_text().split())} in {seconds}"

    def beside_tunner(self, epochs: int = 3) -> str:
        """Both get the same arrays. It runs at two rates."""
        teacher, twin, x = (self.folder / name for name in ("mean.tflite", "twin.tflite", "x.npy"))
        with_mean(self.tuned("v1"), teacher)
        per_tensor_twin(teacher, self.inputs("labelled", 200), twin)
        np.save(x, self.inputs("unlabelled"))
        runs = {"ours": self.train("beside", twin, x, "--teacher", teacher, "--epochs", epochs)}
        for rate in 1e-3, 1e-2:
            output, started = self.folder / f"tunner_{rate}.tflite", time.perf_counter()
            command = [sys.executable, "-m", "benchmarks.tunner", twin, teacher, x, epochs, rate]
            subprocess.run(list(map(str, [*command, output])), cwd=ROOT, check=True)
            runs[f"tunner at {rate}"] = output, f"{time.perf_counter() - started:.0f} s"
        runs |= {"float": (teacher, ""), "start": (twin, "")}
        names = load(self.tuned("v1")).labels
        return "; ".join(f"{n} {self.accuracy(m, names)} {s}" for n, (m, s) in runs.items())

    def printed(self) -> str:
        """Our accuracy and LiteRT's, for quantized classifiers with new heads."""
        maker, found = Maker(self.shared, self.folder), []
        for name in QUANTIZED:
            model = load(maker.path(name))
            count, is_large = (300, True) if name.startswith("mobilenet") else (1000, False)
            (x, y), (tests, truths) = (read_part(SOURCE, p, count) for p in ("train", "t10k"))
            settings = Settings(num_classes=10, epochs=1, train_last=1 if is_large else None)
            model.fit(Data(as_codes(x, model.inputs[0]), y), settings)
            model.save(path := self.folder / "printed.tflite")
            run, codes = judges.runner(path)[0], as_codes(tests, model.inputs[0])
            theirs = np.mean([run(sample)[0].argmax() for sample in codes] == truths)
            found.append(f"{name} {model.evaluate(Data(codes, truths)).accuracy:.1%}, {theirs:.1%}")
        return "; ".join(found)

    def _int8(self, name: str, *flags: object) -> str:
        source, data = self.tuned(name), self.pictures("unlabelled")
        small, seconds = self.train(f"{name}_int8", source, data, "--quantize", "int8", *flags)
        before, after = (self.accuracy(model, load(source).labels) for model in (source, small))
        return f"{before} to {after}, {small.stat().st_size / source.stat().st_size:.0%}, {seconds}"

    def v1_int8(self) -> str:
        return self._int8("v1")

    def v2_int8(self) -> str:
        return self._int8("v2", "--epochs", 1)

    def segmenter_int8(self) -> str:
        bench = Bench(self.shared, self.folder, ["--epochs", "2"])
        root, source = bench.cells_folder("cells", lambda grey: grey), self.folder / "cells.tflite"
        if not source.exists():
            bench.train("cells", bench.models / "deeplabv3_float.tflite", root)
        flags = "--quantize", "int8", "--epochs", 1
        small, seconds = self.train("cells_int8", source, root / "train/images", *flags)
        before, after = (
            judges.mean_iou(m, root / "val", [0, 128, 255], 127.5, 127.5) for m in (source, small)
        )
        size = small.stat().st_size / source.stat().st_size
        return f"{before:.1%} to {after:.1%}, {size:.0%}, {seconds}"


JOBS = "per_tensor", "per_tensor_labels", "v1_int8", "v2_int8", "segmenter_int8"
JOBS += "beside_tunner", "printed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the runs.")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the files")
    parser.add_argument("--keep", type=Path, help="a folder for the models and logs")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        material = Material(arguments.shared, arguments.keep or Path(folder), flags)
        for job in arguments.only:
            print(f"{job}: {getattr(material, job)()}", flush=True)


if __name__ == "__main__":
    main()
