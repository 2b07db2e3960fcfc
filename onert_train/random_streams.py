"""The independent random streams that a run derives from its seed."""

from enum import IntEnum


class Stream(IntEnum):
    """A purpose, as in `default_rng([seed, Stream.SHUFFLE])`. Renumbering changes runs' results."""

    SHUFFLE = 0
    VALIDATION_SPLIT = 1
    AUGMENTATION = 2
    SYNTHETIC_INPUTS = 3
    SYNTHETIC_TARGETS = 4
    LORA_INIT = 5
    SUBSAMPLE = 6
    IMPRINTING_SAMPLES = 7
    NEGATIVE_MIXING = 8
    NEGATIVE_DISTORTION = 9
    NEGATIVE_CLASSES = 10
    HARD_NEGATIVES = 11
    BOOTSTRAP = 12
    AUDIT = 13
    AUDIO_MIXING = 14


class Subsample(IntEnum):
    """What each user of a random subsample adds to the seed, so that their samples differ."""

    BEFORE_AND_AFTER = 1
    RANGE_OBSERVER = 2
    INIT_FROM_FLOAT = 3
    CALIBRATION = 4
    INPUT_MOMENTS = 5
