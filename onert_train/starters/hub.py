"""Downloads pretrained weights from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import ModelError, import_extra
from ..kernels.arrays import Array

_PURPOSE = "A pretrained starter model"


def download_files(repository: str, names: Sequence[str], folder: Path | None) -> dict[str, Path]:
    """Return a repository's files by name: from `folder`, or else from the Hub or its cache."""
    urls = " and ".join(f"https://huggingface.co/{repository}/resolve/main/{n}" for n in names)
    if folder:
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise ModelError(f"{folder} has no {missing[0]}; it must hold {urls}")
        return {name: folder / name for name in names}
    hub = import_extra("huggingface_hub", "hub", _PURPOSE)
    try:
        return {name: Path(hub.hf_hub_download(repository, name)) for name in names}
    except Exception as error:  # The class depends on the library's version and its HTTP client.
        raise ModelError(
            f"cannot download from {repository} ({type(error).__name__}). On a machine with a "
            f"network, save {urls} in a folder, and give that with --weights DIR"
        ) from None


def read_weights(path: Path) -> dict[str, Array]:
    """Return the arrays of a safetensors file by name."""
    safetensors = import_extra("safetensors", "hub", _PURPOSE)
    try:
        return dict(import_extra("safetensors.numpy", "hub", _PURPOSE).load_file(path))
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} is damaged ({error}); download it again") from None
