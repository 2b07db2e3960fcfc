"""Background audio: the classes that stand for it, and the folder that holds noise."""

import re

NOISE_FOLDER = "_background_noise_"  # As in the Speech Commands dataset.

_BACKGROUND_NAME = re.compile(
    r"[\d_ ]*((other|unknown|negative)s?([_ -]?words?)?|silence|none|(background[_ -]?)?noise"
    r"|background|no[nt][_ -].+)_*",
    re.IGNORECASE,
)


def is_background_class(name: str) -> bool:
    """Return whether a class's name, such as "other" or "_silence_", stands for no event."""
    return _BACKGROUND_NAME.fullmatch(name) is not None
