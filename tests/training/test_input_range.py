"""Detecting that a model without metadata works better with another input range."""

import pytest

from tests.builders.trained_classifiers import FLOWER_CLASSES, flower_model, write_flower_folders


@pytest.mark.parametrize("options", [[], ["--num-classes", "auto"]])
def test_a_warning_names_the_range_that_the_model_expects(cli, tmp_path, options):
    flower_model().save("m.tflite")
    write_flower_folders(tmp_path / "photos", FLOWER_CLASSES)
    arguments = ["m.tflite", "--data", "photos", "--epochs", 1, *options]
    warning = next(line for line in cli(*arguments).out.splitlines() if line.startswith("Warning"))
    assert "--input-range" in warning
    assert "-1..1" in warning
    assert "Warning" not in cli(*arguments, "--input-range", "-1..1").out
