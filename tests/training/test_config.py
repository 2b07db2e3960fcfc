"""`resolve_config`, which turns the user's `Settings` into a `RunConfig`."""

from pathlib import Path

import pytest

from onert_train import Settings, machine
from onert_train.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS
from onert_train.training.config import resolve_config


def test_defaults_are_filled_in():
    config = resolve_config(Settings())
    assert config.epochs == config.settings.epochs == DEFAULT_EPOCHS
    assert config.batch_size == config.settings.batch_size == DEFAULT_BATCH_SIZE
    assert config.hardware.threads == config.settings.threads == machine.count_usable_cores()
    assert config.checkpoint_dir is None
    assert not config.has_augmentation


def test_explicit_values_are_kept_even_if_they_are_zero():
    settings = Settings(epochs=0, learning_rate=0, batch_size=7, threads=3, checkpoint_dir="saved")
    config = resolve_config(settings)
    assert (config.epochs, config.batch_size, config.hardware.threads) == (0, 7, 3)
    assert config.recipe.learning_rate == 0
    assert config.checkpoint_dir == Path("saved")


@pytest.mark.parametrize(("optimizer", "learning_rate"), [("sgd", 0.01), ("adam", 0.001)])
def test_a_recipe_field_is_open_only_if_the_user_did_not_set_it(optimizer, learning_rate):
    automatic = resolve_config(Settings(optimizer=optimizer))
    explicit = resolve_config(Settings(optimizer=optimizer, learning_rate=learning_rate))
    assert automatic.recipe == explicit.recipe
    assert automatic.open_choices - explicit.open_choices == {"learning_rate"}
    assert explicit.is_open("schedule")


def test_resolving_the_resolved_settings_changes_nothing():
    config = resolve_config(Settings(warmup=2))
    assert resolve_config(config.settings) == config


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"learning_rate": 0.1}, False),
        ({"learning_rate": 0.1, "step_scale": "rms"}, True),
        ({"learning_rate": 0.1, "layer_decay": 0.9}, True),
    ],
)
def test_per_weight_step_sizes_need_a_request_or_an_automatic_run(options, expected):
    assert resolve_config(Settings(**options)).may_scale_steps == expected
