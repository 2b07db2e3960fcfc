"""Decides whether augmentation may mirror images, which it must not if that changes a class."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..errors import SettingsError
from ..messages import Notifier
from .config import RunConfig
from .setup import TrainingSetup

# Words for a side or a direction of turning, in English and a few other languages. The L of
# "L_eye" counts too.
_SIDED_NAME = re.compile(
    r"(?<![^\W\d_])(left|right|links|linke|rechts|rechte|gauche|droit|izquierd|derech|esquerd|direit"
    r"|sinistr|destr[ao]|(anti|counter)?clockwise|c?cw\b|east|west|[lr](?![^\W\d_]))"
    r"|(?-i:[a-z](Left|Right))|[左右]|왼|오른",
    re.IGNORECASE,
)


def choose_mirroring(setup: TrainingSetup, config: RunConfig, notifier: Notifier) -> RunConfig:
    """Return the config with `flip` on for `--augment`, unless a class depends on the side."""
    has_images = any(feed.is_augmented for feed in setup.training.inputs)
    if not (has_images and (config.flip or config.augment)):
        return config
    for objective in setup.task.objectives:
        if reason := objective.no_flip_reason:
            if config.flip:
                raise SettingsError(f"--flip cannot be used, since {reason}")
            notifier.info(f"Images are not mirrored, since {reason}.")
            return config
    names = [name for objective in setup.task.objectives for name in objective.class_names]
    sided = [name for name in names if _SIDED_NAME.search(name)]
    if config.flip:
        if _differ_only_by_side(sided):
            raise SettingsError(f"--flip would change the class '{sided[0]}'; leave it out")
        return config
    # A class that is named by one character is probably that letter or digit, such as "b" or "3".
    asymmetric = sided or [name for name in names if len(name) == 1]
    if asymmetric:
        notifier.info(
            f"Images are not mirrored, since that may change the class '{asymmetric[0]}'."
        )
        return config
    return replace(config, flip=True)


def _differ_only_by_side(names: Sequence[str]) -> bool:
    """Return whether two of the names are the same but for their word for a side."""
    stems = [_SIDED_NAME.sub("", name) for name in names]
    return len(set(stems)) < len(stems)
