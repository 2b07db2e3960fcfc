"""Pruning, a smaller input and full-integer files, measured in real runtimes on held-out data."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from examples.mobilenetv2.prepare_data import DATASET_FOLDER, read_split, write_images
from onert_train import Data, GraphBuilder, History, Settings, load

from . import reference_metrics
from .common import add_shared_option
from .jobs import CELL_GREYS, DEEPLAB, SSD, YOLO, write_cell_masks
from .quantizing import MOBILENETS
from .workloads import find_shared_model

NUM_TEST_IMAGES = 2000
TIMING_ROUNDS = 200
RESIZE_EPOCHS = 2


class Case(NamedTuple):
    """A model, its data, and an independent measurement of its metric in LiteRT."""

    source: Path
    data: Data
    metric: str
    judge: Callable[[Path], float]
    input_size: int
    is_dequantized: bool = False
    epochs: int | None = None  # Of the unpruned model.


def write_fashion_images(folder: Path, count: int) -> Path:
    root = folder / f"fashion{count}"
    if not root.exists():
        write_images(root / "train", *read_split(DATASET_FOLDER, "train", count))
        write_images(root / "val", *read_split(DATASET_FOLDER, "t10k", NUM_TEST_IMAGES))
    return root


def write_squeeze_excite_network(path: Path) -> Path:
    """Write an untrained network of MobileNetV3's blocks, for 32x32 images."""
    rng = np.random.default_rng(0)
    b = GraphBuilder()

    def add_layer(kind: str, x: int, filters: int, size: int = 1, **options: object) -> int:
        shape = (filters, size, size, b.shape(x)[-1])
        fan_in = np.prod(shape[1:])
        if kind == "DEPTHWISE_CONV_2D":
            shape, fan_in = (1, size, size, filters), size * size
        weights = np.float32(rng.standard_normal(shape) * (2 / fan_in) ** 0.5)
        return b.op(kind, x, weights, np.zeros(filters, np.float32), **options)

    x = add_layer("CONV_2D", b.input((1, 32, 32, 3)), 16, 3, activation="RELU")
    for filters, stride in (24, 2), (24, 1), (48, 2), (48, 1):
        width = 6 * b.shape(x)[-1]
        y = add_layer("CONV_2D", x, width, activation="RELU")
        y = add_layer("DEPTHWISE_CONV_2D", y, width, 3, stride_h=stride, stride_w=stride)
        y = b.op("HARD_SWISH", y)
        gate = b.op("MEAN", y, [1, 2], keep_dims=True)
        gate = add_layer("CONV_2D", gate, width // 4, activation="RELU")
        gate = b.op("LOGISTIC", add_layer("CONV_2D", gate, width))
        y = add_layer("CONV_2D", b.op("MUL", y, gate), filters)
        x = b.op("ADD", x, y) if stride == 1 else y
    logits = add_layer("CONV_2D", b.op("MEAN", x, [1, 2], keep_dims=True), 10)
    b.build(b.op("SOFTMAX", b.op("RESHAPE", logits, [1, 10])), format="tflite").save(path)
    return path


def measure_accuracy(root: Path, mean: float, std: float, model: Path) -> float:
    predict, shape = reference_metrics.load_in_litert(model)
    class_names = load(model).labels
    is_correct = []
    for path in root.glob("val/*/*"):
        scores = predict((reference_metrics.read_image(path, shape) - mean) / std)[0]
        is_correct.append(class_names[scores.argmax()] == path.parent.name)
    return float(np.mean(is_correct))


def measure_speedup(slow: Path, fast: Path) -> float:
    """Return the ratio of two models' median times in LiteRT, on one thread and in turns."""
    interpreters = [Interpreter(str(path), num_threads=1) for path in (slow, fast)]
    for interpreter in interpreters:
        interpreter.allocate_tensors()
        (detail,) = interpreter.get_input_details()
        interpreter.set_tensor(detail["index"], np.ones(detail["shape"], detail["dtype"]))
    durations: list[list[float]] = [[], []]
    for _ in range(TIMING_ROUNDS):
        for interpreter, times in zip(interpreters, durations, strict=True):
            start = time.perf_counter()
            interpreter.invoke()
            times.append(time.perf_counter() - start)
    return statistics.median(durations[0]) / statistics.median(durations[1])


def list_cases(shared: Path, folder: Path) -> dict[str, Callable[[], Case]]:
    models = shared / "models/public"
    data = shared / "data"

    def classify(source: Path, count: int, size: int, input_range: str, **fields: object) -> Case:
        root = write_fashion_images(folder, count)
        scaling = {"-1..1": (127.5, 127.5), "0..255": (0.0, 1.0)}[input_range]
        judge = partial(measure_accuracy, root, *scaling)
        dataset = Data.open(root, input_range=input_range)
        return Case(source, dataset, "accuracy", judge, size, **fields)

    def segment() -> Case:
        root = write_cell_masks(data, folder / "cells", CELL_GREYS)

        def judge(path: Path) -> float:
            return reference_metrics.mean_iou(path, root / "val", CELL_GREYS, 127.5, 127.5)

        return Case(models / DEEPLAB, Data.open(root), "mean_iou", judge, 161)

    def detect(source: Path, size: int, is_yolo: bool) -> Case:
        root = data / "blood_cells_voc"

        def judge(path: Path) -> float:
            images = reference_metrics.read_voc(root, "val", load(path).labels)
            return reference_metrics.evaluate_detector(path, images, is_yolo)[0]

        return Case(source, Data.open(root), "ap50", judge, size)

    excite = write_squeeze_excite_network(folder / "excite.tflite")
    return {
        "mobilenet-v1": lambda: classify(models / MOBILENETS["v1"], 1000, 128, "-1..1"),
        "mobilenet-v2": lambda: classify(
            models / MOBILENETS["v2"], 1000, 96, "-1..1", is_dequantized=True, epochs=3
        ),
        "resnet": lambda: classify(models / "pretrainedResnet.tflite", 10000, 24, "0..255"),
        "squeeze-excite": lambda: classify(excite, 10000, 24, "-1..1"),
        "deeplab": segment,
        "ssd": lambda: detect(models / SSD, 192, is_yolo=False),
        "yolo": lambda: detect(models / YOLO, 160, is_yolo=True),
    }


def train(source: Path, output: Path, data: Data, **settings: object) -> History:
    model = load(source)
    history = model.fit(data, Settings(**settings))
    model.save(output)
    return history


def run_case(name: str, case: Case, folder: Path) -> str:
    """Return the table cells: each file's metric in LiteRT, and in brackets the printed one."""

    def describe(path: Path, history: History) -> str:
        after = history.after
        printed = after.accuracy if case.metric == "accuracy" else after.metrics[case.metric]
        return f"{case.judge(path):.3f} ({printed:.3f})"

    whole, pruned, resized = (folder / f"{name}.{kind}.tflite" for kind in ("0", "1", "2"))
    if not whole.exists():
        model = load(case.source)
        if case.is_dequantized:
            model.dequantize()
        model.fit(case.data, Settings(num_classes="auto", epochs=case.epochs))
        model.save(whole)
    cells = [f"{case.judge(whole):.3f}"]
    cells.append(describe(pruned, train(whole, pruned, case.data, prune=0.5)))
    cells.append(f"{measure_speedup(whole, pruned):.2f}x")
    history = train(whole, resized, case.data, input_size=case.input_size, epochs=RESIZE_EPOCHS)
    cells += [str(case.input_size), describe(resized, history)]
    return " | ".join(cells)


def check_microcontroller_files(shared: Path, folder: Path) -> None:
    """Print what tflite-micro and Vela make of three kinds of full-integer models."""
    rng = np.random.default_rng(0)
    print("| Model | Float tensors | Estimated arena | In tflite-micro | Off the NPU |")
    images = Data.open(write_fashion_images(folder, 1000))
    runs = {
        MOBILENETS["v1"]: Settings(num_classes="auto", input_size=96, quantize="int8", epochs=1),
        "kws_ref_model": Settings(epochs=0),
        "keras_conv1d": Settings(quantize="int8", epochs=0),
    }
    for name, settings in runs.items():
        model = load(find_shared_model(shared, Path(name).stem))
        data = images
        if not settings.num_classes:  # Only the ranges of the activations depend on the samples.
            data = Data(rng.standard_normal((64, *model.inputs[0].shape[1:]), np.float32))
            data = data if settings.quantize else None
        history = model.fit(data, Settings(**vars(settings) | {"io_type": "int8"}))
        floats = reference_metrics.count_float_tensors(model.to_bytes())
        arena = model.check_target("tflite-micro").arena
        on_cpu = ", ".join(model.check_target("ethos-u").not_offloaded) or "None"
        print(f"| {name} | {floats} | {history.costs_after.arena:,} | {arena:,} | {on_cpu} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="CASE", help="cases, or microcontroller")
    parser.add_argument("--keep", type=Path, help="a folder in which unpruned models are reused")
    add_shared_option(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        cases = list_cases(arguments.shared, folder)
        print("| Case | Unpruned | Pruned | Speed-up | Input size | At that size |")
        for name in arguments.only or [*cases, "microcontroller"]:
            if name == "microcontroller":
                check_microcontroller_files(arguments.shared, folder)
            else:
                print(f"| {name} | {run_case(name, cases[name](), folder)} |", flush=True)


if __name__ == "__main__":
    main()
