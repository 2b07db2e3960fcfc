"""Pairs of a model and labelled data, of different kinds and lengths."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from examples.mobilenetv2.prepare_data import CLASSES, SOURCE, as_input, read_part, write_pictures
from onert_train import Data, Model, Settings, load

from .models import ROOT, run_example, transformer


class Pair(NamedTuple):
    model: Model
    training: Data
    test: Data
    epochs: int
    classes: int | None = None  # Of a new head.


class Maker:
    """Each method with a docstring makes one pair; the docstring is its row's title."""

    def __init__(self, shared: Path, folder: Path) -> None:
        self.shared, self.folder = shared, folder

    def path(self, name: str) -> Path:
        return next(self.shared.glob(f"models/*/{name}*"))

    def fashion(self, count: int, prepare: Callable[[np.ndarray], np.ndarray]) -> list[Data]:
        parts = read_part(SOURCE, "train", count), read_part(SOURCE, "t10k", 2000)
        return [Data(prepare(images), labels) for images, labels in parts]

    def pictures(self, name: str, part: str, rows: slice, classes: int = 10) -> Data:
        images, labels = read_part(SOURCE, part, 10_000)
        images, labels = images[labels < classes][rows], labels[labels < classes][rows]
        write_pictures(self.folder / name, images, labels)
        return Data.open(self.folder / name)

    def banking(self, intents: int, length: int, words: dict[str, int] | int) -> list[Data]:
        """`words` is a vocabulary, or the size of one to count from the training part."""
        folder = self.shared / "data/banking77"
        parts = [
            list(csv.reader(io.StringIO((folder / f"{part}.csv").read_text())))[1:]
            for part in ("train", "test")
        ]
        names = list(dict.fromkeys(name for _, name in parts[0]))[:intents]
        parts = [
            [(re.findall(r"[\w']+", t.lower()), names.index(n)) for t, n in part if n in names]
            for part in parts
        ]
        if isinstance(words, int):
            common = Counter(word for text, _ in parts[0] for word in text).most_common(words - 3)
            words = {word: index for index, (word, _) in enumerate(common, start=3)}

        def tokens(text: list[str]) -> list[int]:
            return [1, *(words.get(word, 2) for word in text), *[0] * length][:length]

        return [
            Data(np.array([tokens(t) for t, _ in part]), np.array([label for _, label in part]))
            for part in parts
        ]

    def mobilenet_v1(self) -> Pair:
        """MobileNetV1 0.25, new head; 1,000 pictures, 3 epochs"""
        parts = (self.pictures(part, part, slice(1000)) for part in ("train", "t10k"))
        return Pair(load(self.path("mobilenet_v1_0.25")), *parts, 3, len(CLASSES))

    def few_pictures(self) -> Pair:
        """The same, already tuned on 5 classes; 15 more pictures, 5 epochs"""
        model = load(self.path("mobilenet_v1_0.25"))
        model.replace_head(5)
        head_only = Settings(train_last=1, learning_rate=3e-3, epochs=30, schedule="cosine")
        model.fit(self.pictures("first", "train", slice(300), 5), head_only)
        more = self.pictures("more", "train", slice(300, 315), 5)
        return Pair(load(model.to_bytes()), more, self.pictures("held", "t10k", slice(600), 5), 5)

    def wake_words(self) -> Pair:
        """Visual wake words, new head; 1,000 pictures, 5 epochs"""
        parts = self.fashion(1000, lambda images: (as_input(images, 96) * 90 + 73) / 255)
        return Pair(load(self.path("vww_96_float")), *parts, 5, len(CLASSES))

    def resnet_int8(self) -> Pair:
        """ResNet in int8, its own head; 2,000 pictures, 2 epochs"""
        parts = self.fashion(2000, lambda images: as_input(images, 32) * 90 + 73)
        return Pair(load(self.path("pretrainedResnet_quant")), *parts, 2)

    def lstm(self) -> Pair:
        """LSTM, its own head; 4,000 pictures, 3 epochs"""
        return Pair(load(self.path("trained_lstm")), *self.fashion(4000, lambda x: x / 255), 3)

    def embeddings(self) -> Pair:
        """Averaged embeddings, new head; 10 banking intents, 40 epochs"""
        path = self.path("test_model_nl_classifier")
        lines = zipfile.ZipFile(path).read("vocab.txt").decode().split("\n")
        words = {word: int(index) for word, index in (line.split(" ") for line in lines if line)}
        return Pair(load(path), *self.banking(10, 256, words), 40, 10)

    def encoder(self) -> Pair:
        """Transformer from scratch; 10 banking intents, 8 epochs"""
        transformer(self.folder / "encoder.circle", tokens=20, width=64)
        return Pair(load(self.folder / "encoder.circle"), *self.banking(10, 20, 1000), 8)

    def decoder(self) -> Pair:
        """Decoder from scratch; the next letter of 20,000 texts, 2 epochs"""
        text = list((self.shared / "data/language/shakespeare.txt").read_text().lower())
        letters = np.unique(text, return_inverse=True)[1][: 9 * 22_000].reshape(-1, 9)
        parts = (Data(part[:, :-1], part[:, 1:]) for part in np.split(letters, [20_000]))
        return Pair(load(self.path("tico_decoder")), *parts, 2)

    def cnn(self) -> Pair:
        """CNN from scratch; 4,000 pictures, 3 epochs"""
        return Pair(load(self.path("keras_cnn_fresh")), *self.fashion(4000, lambda x: x / 255), 3)

    def deep(self) -> Pair:
        """MobileNetV2 from scratch; 3,000 pictures, 2 epochs"""
        path, samples = self.folder / "deep.circle", self.folder / "samples.npy"
        np.save(samples, as_input(read_part(SOURCE, "train", 500)[0], 32))
        options = "--size", 32, "--classes", 10, "--samples", samples
        run_example("mobilenetv2/build_model.py", path, *options)
        return Pair(load(path), *self.fashion(3000, lambda images: as_input(images, 32)), 2)

    def mlp(self) -> Pair:
        """MLP from scratch; 60,000 pictures, 5 epochs"""
        parts = self.fashion(60_000, lambda images: images.reshape(-1, 784) / np.float32(255))
        return Pair(load(self.path("keras_mlp")), *parts, 5)

    def digits(self) -> Pair:
        """The digits example; 5 epochs"""
        run_example("digits/build_model.py", self.folder / "digits.circle")
        with np.load(ROOT / "examples/digits/digits.npz") as arrays:
            x, y, *test = (arrays[name] for name in arrays)
        return Pair(load(self.folder / "digits.circle"), Data(x, y), Data(*test), 5)

    def gestures(self) -> Pair:
        """Hand gestures, a model that knows them; 3,600 rows, 5 epochs"""
        rows = np.loadtxt(self.path("keypoint.csv"), delimiter=",")
        parts = np.split(np.random.default_rng(0).permutation(rows[rows[:, 0] < 3]), [3600])
        data = (Data(part[:, 1:], part[:, 0].astype(int)) for part in parts)
        return Pair(load(self.path("keypoint_classifier")), *data, 5)

    def many_rows(self) -> Pair:
        """The same model; 2 million rows that a random network labels, 1 epoch"""
        rng = np.random.default_rng(0)
        x = rng.random((2_020_000, 42), np.float32) - 0.5
        y = (np.abs(x @ rng.normal(size=(42, 6))) @ np.kron(np.eye(3), [[1], [1]])).argmax(axis=1)
        parts = Data(x[20_000:], y[20_000:]), Data(x[:20_000], y[:20_000])
        return Pair(load(self.path("keypoint_classifier")), *parts, 1)

    def blood_cells(self) -> Pair:
        """MobileNetV2 in uint8, new head; 240 cut-out blood cells, 3 epochs"""
        source, counts = self.shared / "data/blood_cells_voc", Counter[str]()
        for path in sorted(source.glob("Annotations/*.xml")):
            picture = Image.open(source / "JPEGImages" / f"{path.stem}.jpg")
            for cell in ElementTree.parse(path).iter("object"):
                name = cell.findtext("name")
                left, top, right, bottom = (int(edge.text) for edge in cell.find("bndbox"))
                counts[name] += 1
                if counts[name] <= 180:  # A square of one size, so that size gives nothing away.
                    x, y = (left + right) // 2, (top + bottom) // 2
                    folder = self.folder / ("cells" if counts[name] <= 80 else "held") / name
                    folder.mkdir(parents=True, exist_ok=True)
                    square = picture.crop((x - 80, y - 80, x + 80, y + 80))
                    square.save(folder / f"{counts[name]}.png")
        parts = Data.open(self.folder / "cells"), Data.open(self.folder / "held")
        return Pair(load(self.path("mobilenet_v2_1.0_224_quant")), *parts, 3, 3)

    def reviews(self) -> Pair:
        """A review classifier, new head; all 77 banking intents, 15 epochs"""
        return Pair(load(self.path("movie_review")), *self.banking(77, 256, 3000), 15, 77)

    def keywords_int8(self) -> Pair:
        """Keyword spotter in int8, new head; 3,000 halved pictures, 3 epochs"""

        def as_spectrum(images: np.ndarray) -> np.ndarray:
            rows, columns = np.arange(49) * 28 // 49, np.arange(10) * 2 + 4
            return images[:, rows][:, :, columns] / 8 - 16

        parts = self.fashion(3000, as_spectrum)
        return Pair(load(self.path("kws_ref_model")), *parts, 3, len(CLASSES))


PAIRS = {name: make for name, make in vars(Maker).items() if callable(make) and make.__doc__}
PAIRS.pop("banking")
HELD_OUT = ("blood_cells", "reviews", "keywords_int8")  # The recipe's rules were not tuned on them.
