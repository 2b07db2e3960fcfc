"""How many planted wrong labels and edited copies `audit` finds, beside cleanlab.

5% of each set's training labels are changed at random, and edited copies of other training samples
are put into its validation split. cleanlab gets the same features, and predictions from five folds
of scikit-learn's logistic regression.
"""

import argparse
import csv
import io
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import onert_train
from onert_train.diagnostics.audit.features import describe_samples
from onert_train.tasks.selection import make_context
from tests.support import state_of

from . import image_sets
from .common import add_shared_option, read_banking77

WRONG_SHARE = 0.05
NUM_LEAKS = 60
# The method was tuned on the first five.
SETS = ("fruit", "fashion", "intents", "digits_spoken", "digits_table")
SETS += ("packages", "clip_art", "other_intents", "sounds", "gestures")


class Planted(NamedTuple):
    """A data set with known faults, which are named as `audit` names samples."""

    model: onert_train.Model
    data: Path
    wrong: set[str]
    leaks: set[str]


def edit_image(source: Path, target: Path, number: int, rng: np.random.Generator) -> None:
    image = Image.open(source).convert("RGB")
    width, height = image.size
    edits = [
        lambda: image.resize((width * 2 // 3, height * 2 // 3)),
        lambda: ImageEnhance.Brightness(image).enhance(rng.choice([0.8, 1.2])),
        lambda: image.crop((width // 20, height // 20, width - width // 20, height)),
        lambda: ImageOps.mirror(image),
        lambda: image.rotate(4, Image.Resampling.BILINEAR),
        lambda: image.filter(ImageFilter.GaussianBlur(width / 200)),
    ]
    edits[number % len(edits)]().save(target, "JPEG", quality=70)


def edit_audio(source: Path, target: Path, number: int, rng: np.random.Generator) -> None:
    audio, rate = soundfile.read(source)
    match number % 4:
        case 0:
            audio = audio / 2
        case 1:
            audio = audio + rng.normal(0, audio.std() / 20, len(audio))
        case 2:
            audio = np.r_[np.zeros(rate // 20), audio]
        case 3:
            encoded = io.BytesIO()
            soundfile.write(encoded, audio, rate, format="OGG")
            audio, _ = soundfile.read(io.BytesIO(encoded.getvalue()))
    soundfile.write(target, audio.clip(-1, 1), rate, format="WAV")


def edit_text(cells: list[str], number: int, rng: np.random.Generator) -> list[str]:
    (text,) = cells
    cut = rng.integers(len(text))
    edits = [text.upper(), f"{text.rstrip('?.')}!!", text[:cut] + text[cut + 1 :], f"Hi, {text}"]
    return [edits[number % len(edits)]]


def edit_row(cells: list[str], number: int, rng: np.random.Generator) -> list[str]:
    values = np.array(cells, float)
    return [f"{value:.3f}" for value in values * rng.normal(1, 0.002, len(values))]


def plant_in_folders(model: onert_train.Model, folder: Path, edit: Callable) -> Planted:
    rng = np.random.default_rng(0)
    files = sorted(folder.glob("train/*/*"))
    classes = sorted({path.parent.name for path in files})
    shuffled = [files[index] for index in rng.permutation(len(files))]
    planted = Planted(model, folder, set(), set())
    for number, path in enumerate(shuffled[-NUM_LEAKS:]):
        suffix = ".jpg" if edit is edit_image else ".wav"
        target = folder / "val" / path.parent.name / f"copy{number}{suffix}"
        edit(path, target, number, rng)
        planted.leaks.add(str(target))
    for path in shuffled[: round(WRONG_SHARE * len(files))]:
        label = rng.choice([name for name in classes if name != path.parent.name])
        planted.wrong.add(str(path.rename(folder / "train" / label / f"moved_{path.name}")))
    return planted


def plant_in_tables(
    model: onert_train.Model, folder: Path, header: list[str], rows: list, edit: Callable
) -> Planted:
    """Write a fifth of the rows, which end in their label, as val.csv and the rest as train.csv."""
    rng = np.random.default_rng(0)
    rows = [[" ".join(str(cell).split()) for cell in rows[i]] for i in rng.permutation(len(rows))]
    tables = {"train": rows[len(rows) // 5 :], "val": rows[: len(rows) // 5]}
    classes = sorted({row[-1] for row in rows})
    planted = Planted(model, folder, set(), set())
    for number, (*cells, label) in enumerate(tables["train"][-NUM_LEAKS:]):
        tables["val"].append([*edit(cells, number, rng), label])
        planted.leaks.add(f"{folder / 'val.csv'}, line {len(tables['val']) + 1}")
    for index, row in enumerate(tables["train"][: round(WRONG_SHARE * len(tables["train"]))]):
        row[-1] = rng.choice([name for name in classes if name != row[-1]])
        planted.wrong.add(f"{folder / 'train.csv'}, line {index + 2}")
    folder.mkdir()
    for split, table in tables.items():
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *table])
    return planted


def plant(name: str, shared: Path, folder: Path) -> Planted:
    public = shared / "models/public"
    if name.endswith("intents"):
        rows = read_banking77(shared, "train")
        intents = sorted({intent for _, intent in rows})[name == "other_intents" :: 4]
        rows = [row for row in rows if row[1] in intents]
        model = onert_train.new("minilm", input_size=32)
        return plant_in_tables(model, folder, ["text", "label"], rows, edit_text)
    if name in ("gestures", "digits_table"):
        if name == "gestures":
            table = np.loadtxt(public / "keypoint.csv", delimiter=",")
            x, y = table[:, 1:], table[:, 0].astype(int)
        else:
            digits = np.load(Path(__file__).parents[1] / "examples/digits/digits.npz")
            x, y = digits["x"].reshape(len(digits["x"]), -1), digits["y"]
        model = onert_train.new("sensor", input_size=(x.shape[1], 1))
        header = [*(f"x{column}" for column in range(x.shape[1])), "label"]
        return plant_in_tables(
            model, folder, header, [[*a, b] for a, b in zip(x, y, strict=True)], edit_row
        )
    if name in ("sounds", "digits_spoken"):
        shutil.copytree(
            shared / ("data/esc10" if name == "sounds" else "data/spoken_digits"), folder
        )
        return plant_in_folders(onert_train.load(public / "yamnet.tflite"), folder, edit_audio)
    if name in ("fruit", "packages"):
        image_sets.copy_groceries(shared, folder, name)
    else:
        getattr(image_sets, f"write_{name}")(shared, folder)
    return plant_in_folders(onert_train.new("mobilenetv2"), folder, edit_image)


def run_cleanlab(planted: Planted) -> tuple[list[str], list[str]]:
    """Return the samples with label issues, the worst first, and those that are near-duplicates."""
    from cleanlab import Datalab
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    data = onert_train.Data.open(planted.data)
    context = make_context(state_of(planted.model), data, onert_train.Settings())
    splits = [context.dataset, context.dataset.validation]
    descriptors, samplers = describe_samples(context, splits, lambda done, total: None)
    features = descriptors.features
    names = np.array([sampler.locate(row) for sampler in samplers for row in sampler.rows])
    labels = np.concatenate([split.first_target.read_all() for split in splits]).astype(str)
    scaled = (features - features.mean(axis=0)) / features.std(axis=0).mean()
    classifier = LogisticRegression(C=0.05, max_iter=300)
    probabilities = cross_val_predict(classifier, scaled, labels, cv=5, method="predict_proba")
    lab = Datalab({"label": labels.tolist()}, label_name="label", verbosity=0)
    kinds = {"label": {}, "near_duplicate": {}}
    lab.find_issues(pred_probs=probabilities, features=features, issue_types=kinds)
    issues = lab.get_issues()
    ranked = names[issues["label_score"].to_numpy().argsort()]
    return ranked.tolist(), names[issues["is_near_duplicate_issue"].to_numpy()].tolist()


def format_found(planted: Planted, ranked_labels: list[str], leaks: list[str]) -> str:
    """Return the share of wrong labels among twice as many findings, and that of the leaks."""
    found = planted.wrong.intersection(ranked_labels[: 2 * len(planted.wrong)])
    leak_share = len(planted.leaks.intersection(leaks)) / len(planted.leaks)
    return f"{len(found) / len(planted.wrong):.0%} | {leak_share:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help=f"of {', '.join(SETS)}; by default all")
    add_shared_option(parser)
    arguments = parser.parse_args()
    print(
        "| Set | Samples | Seconds | Labels | Leaks | Other leaks | cleanlab's labels | Its leaks |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in arguments.sets or SETS:
        with tempfile.TemporaryDirectory() as folder:
            planted = plant(name, arguments.shared, Path(folder, name))
            start = time.perf_counter()
            audit = planted.model.audit(planted.data)
            seconds = time.perf_counter() - start
            labels = [finding.sample for finding in audit.findings if finding.problem == "label"]
            leaks = [finding.sample for finding in audit.findings if finding.problem == "leak"]
            print(
                f"| {name} | {sum(audit.samples.values()):,} | {seconds:.0f} | "
                f"{format_found(planted, labels, leaks)} | {len(set(leaks) - planted.leaks)} | "
                f"{format_found(planted, *run_cleanlab(planted))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
