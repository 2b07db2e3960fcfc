"""Background classes: those of audio that stand for no event, such as "other" or "_silence_"."""

import re
from collections.abc import Sequence

import numpy as np

from ..columns import Column
from ..labels import factorize_labels, find_class_names
from .waveforms import AudioColumn

_NO_SPEECH = r"silence|(background[_ -]?)?noise|background"
_OTHER_SPEECH = r"(other|unknown|negative)s?([_ -]?words?)?|none|no[nt][_ -].+"


def _has_name(name: str, pattern: str) -> bool:
    return re.fullmatch(rf"[\d_ ]*({pattern})_*", name, re.IGNORECASE) is not None


def is_background_class(name: str) -> bool:
    return _has_name(name, _NO_SPEECH) or _has_name(name, _OTHER_SPEECH)


def mark_background(split: Sequence[Column]) -> None:
    """Tell a split's clips which of them are background, and which may become noise alone.

    Noise alone can have only one class. If several may be that one, none gets it.
    """
    if len(split) != 2 or not isinstance(clips := split[0], AudioColumn):
        return
    if not (split[1].has_values and len(split[1].shape) == 1 and find_class_names(split[1])):
        return
    labels, codes = factorize_labels(split[1])
    names = list(map(str, labels))
    is_background = np.array(list(map(is_background_class, names)))
    is_quiet = np.array([_has_name(name, _NO_SPEECH) for name in names])
    candidates = is_quiet if is_quiet.any() else is_background
    clips.is_background = is_background[codes]
    if candidates.sum() == 1:
        clips.may_be_lone_noise = candidates[codes]
