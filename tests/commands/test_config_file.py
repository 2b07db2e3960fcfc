"""`--config`: options from TOML, and repeating a run from its report."""

import hashlib
import json

import numpy as np
import pytest

from onert_train import __version__
from tests.support import blobs

TRAIN = "m.tflite", "--data", "d.npz"


def read_report(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--num-classes", "auto", "--validation-split", 0.2, "--seed", 3, "--no-shuffle"),
        (
            "--lr",
            0.01,
            "--class-weights",
            "1,2,3",
            "--input-mean",
            "1,2,3,4,5,6",
            "--loss",
            "focal",
        ),
        ("--quantize", "int8", "--num-classes", 3, "--max-size", "1MB", "--freeze", 0),
        ("--time-budget", "2s"),
        ("--epoch", 2, "--learning_rate", 0.02, "--optimizer", 1),
    ],
)
def test_a_run_repeated_from_its_report_writes_the_same_bytes(cli, project, flags):
    cli(*TRAIN, *flags, "-o", "first.tflite", "--report", "run.json", "--allow-worse")
    assert "differs" not in cli("--config", "run.json", "-o", "second.tflite").out
    assert (project / "first.tflite").read_bytes() == (project / "second.tflite").read_bytes()


def test_a_report_has_the_version_and_hashes_and_changed_data_is_named(cli, project):
    cli(*TRAIN, "-o", "first.tflite", "--report", "run.json")
    report = read_report(project / "run.json")
    assert report["version"] == __version__
    for key, name in ("model", "m.tflite"), ("data", "d.npz"):
        assert report["sha256"][key] == hashlib.sha256((project / name).read_bytes()).hexdigest()
    written = (project / "first.tflite").read_bytes()
    x, y = blobs(seed=1)
    np.savez(project / "d.npz", x=x, y=y)
    assert "differs from its report in the data" in cli("--config", "run.json").out
    assert (project / "first.tflite").read_bytes() == written
    assert read_report(project / "run.json") == report


def test_a_report_without_options_gives_its_settings(cli, project):
    cli(*TRAIN, "--epochs", 2, "--report", "run.json")
    report = read_report(project / "run.json")
    del report["options"], report["sha256"], report["version"]
    (project / "old.json").write_text(json.dumps(report))
    cli("--config", "old.json", "--report", "again.json")
    assert read_report(project / "again.json")["settings"] == report["settings"]


def test_flags_override_toml(cli, project):
    (project / "run.toml").write_text(
        'model = "m.tflite"\ndata = "d.npz"\ntime-budget = "1m"\nbatch_size = 7\nlr = 1e-2\n'
        'freeze = ["0"]\nshuffle = false\nkeep-best = true\nclass_weights = [1, 2, 0.5]\n',
        encoding="utf-8-sig",
    )
    cli("--config", "run.toml", "--epochs", 2, "--lr", 0.02, "--report", "run.json")
    settings = read_report(project / "run.json")["settings"]
    expected = {"epochs": 2, "batch_size": 7, "learning_rate": 0.02, "freeze": ["0"]}
    expected |= {"shuffle": False, "keep_best": True, "class_weights": [1, 2, 0.5]}
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epocs = 2", "Did you mean 'epoch"),
        ("epochs = 2.5", "run.toml: epochs"),
        ("epochs = true", "run.toml: epochs"),
        ('flip = "no"', "true or false"),
        ("epochs: 2", "line 1"),
        ("[optimiser_options]\nlr = 1", "no option"),
        ("epochs = -1", "0 or more"),
    ],
)
def test_a_bad_file_is_refused(cli, project, content, message):
    (project / "run.toml").write_text(content)
    assert message in cli(*TRAIN, "--config", "run.toml", status=2).err
