"""The folder `_background_noise_`, which holds noise for training and is no class."""

from pathlib import Path

from ..base import DataPath, LeftOut, Splits
from ..folders import AUDIO, filter_by_suffix
from ..splits import find_split
from .waveforms import AudioColumn

NOISE_FOLDER = "_background_noise_"  # As in the Speech Commands dataset.


def list_noise_files(data: DataPath) -> list[Path]:
    files = filter_by_suffix(data.files, AUDIO.suffixes)
    return [file for file in files if NOISE_FOLDER in data.get_names(file)]


def attach_noise(data: DataPath, files: list[Path], splits: Splits) -> Splits:
    """Give the training clips the noise that is in no held-out split, and account for all of it."""
    for_training = [
        file
        for file in files
        if find_split(*data.get_names(file)[:-1], whole_name=True) in (None, "train")
    ]
    if for_training and isinstance(clips := splits.train[0], AudioColumn):
        clips.noise = AudioColumn(for_training[0].parent, for_training)
    note = LeftOut(f"{files[0].parent} is no class, but noise", files)
    return splits._replace(left_out=[*splits.left_out, note])
