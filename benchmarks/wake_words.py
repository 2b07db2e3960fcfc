"""One spoken digit as a wake word, against the nine others, measured in LiteRT.

Each held-out clip is heard at random places in the window, with a clip of ESC-10 at 10 dB below
it. Training never gets those noises. The features come from TensorFlow and pymicro-features.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import soxr
from ai_edge_litert.interpreter import Interpreter

import onert_train

from .common import add_shared_option, time_training

RATE = 16_000
SNR_DB = 10
TRIALS = 20  # For each clip of the wake word. Each other clip gets a quarter of them.
SEGMENT = 3 * RATE  # A stream has one word in each.
SEGMENT_MARGIN = 3 * RATE // 4  # Before and after the word, so that an answer falls in its segment.
CASES = {
    "yamnet": ("yamnet", ("--num-classes", "auto")),
    "kws": ("kws_ref_model", ("--num-classes", "auto", "--frontend", "mfcc")),
    "microwakeword": ("microwakeword_okay_nabu_v2", ("--frontend", "micro")),
}


def read_clips(paths: list[Path]) -> list[np.ndarray]:
    return [soxr.resample(*soundfile.read(path), RATE) for path in paths]


def write_dataset(digits: Path, word: str, root: Path) -> None:
    """Copy the training clips into `wake` and `other`. The held-out ones choose no epoch."""
    for path in digits.glob("train/*/*.wav"):
        folder = root / ("wake" if path.parent.name == word else "other")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)


def load_model(path: Path) -> Callable[[np.ndarray], float]:
    """Return a function from real inputs to the wake word's score, which is the last output."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()

    def run(values: np.ndarray) -> float:
        scale, zero_point = source["quantization"]
        if scale:
            values = np.rint(values / scale + zero_point).clip(-128, 127)
        stored = values.reshape(source["shape"]).astype(source["dtype"])
        interpreter.set_tensor(source["index"], stored)
        interpreter.invoke()
        scale, zero_point = result["quantization"]
        return (float(interpreter.get_tensor(result["index"]).flat[-1]) - zero_point) * (scale or 1)

    return run


def compute_mfcc(audio: np.ndarray) -> np.ndarray:
    import tensorflow as tf

    spectra = tf.abs(tf.signal.stft((audio / audio.max()).astype(np.float32), 480, 320))
    bands = spectra @ tf.signal.linear_to_mel_weight_matrix(40, 257, RATE, 20.0, 4000.0)
    return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(bands + 1e-6)).numpy()[:, :10]


def add_noise(
    clip: np.ndarray, length: int, noises: list, rng: np.random.Generator, margin: int = 0
) -> np.ndarray:
    """Return `length` samples of noise, with the clip at a random place in them."""
    clip = clip[:length]
    audio = np.zeros(1)
    while audio.std() < 1e-3:  # ESC-10 pads short sounds with silence.
        noise = noises[rng.integers(len(noises))]
        audio = noise[rng.integers(len(noise) - length) :][:length]
    audio = audio * clip.std() / audio.std() / 10 ** (SNR_DB / 20)
    audio[rng.integers(margin, length - margin - len(clip) + 1) :][: len(clip)] += clip
    return audio.clip(-1, 1)


def score_stream(run: Callable, segments: list[np.ndarray]) -> np.ndarray:
    """Return each segment's highest mean of five calls, when all are played as one stream."""
    from pymicro_features import MicroFrontend

    frontend = MicroFrontend()
    chunks = (np.concatenate(segments) * 32767).astype(np.int16).reshape(-1, 160)
    frames = [frontend.process_samples(chunk.tobytes()).features or [0] * 40 for chunk in chunks]
    scores = [run(call) for call in np.reshape(frames, (-1, 3, 40))]
    means = np.convolve(scores, np.ones(5) / 5, "same")
    return means.reshape(len(segments), -1).max(axis=1)


def measure(name: str, path: Path, words: list, others: list, noises: list) -> tuple[float, float]:
    """Return the shares of the wake words and of the other words that score 0.5 or more."""
    rng = np.random.default_rng(0)
    run = load_model(path)
    clips = words * TRIALS + others * (TRIALS // 4)
    if name == "microwakeword":
        order = rng.permutation(len(clips))
        segments = [add_noise(clips[i], SEGMENT, noises, rng, SEGMENT_MARGIN) for i in order]
        scores = score_stream(run, segments)[np.argsort(order)]
    elif name == "kws":
        scores = np.array([run(compute_mfcc(add_noise(c, RATE, noises, rng))) for c in clips])
    else:
        scores = np.array([run(add_noise(clip, 15_600, noises, rng)) for clip in clips])
    is_heard = scores >= 0.5
    return is_heard[: len(words) * TRIALS].mean(), is_heard[len(words) * TRIALS :].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_option(parser)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--words", nargs="+", default=["5", "2"])
    parser.add_argument("--flags", default="", help="More flags for training.")
    options = parser.parse_args()
    digits = options.shared / "data/spoken_digits"
    noises = read_clips(sorted(options.shared.glob("data/esc10/val/*/*.ogg")))
    print("| Model | Word | Seconds | Heard | Other words accepted |")
    for word in options.words:
        paths = sorted(digits.glob("val/*/*.wav"))
        words = read_clips([path for path in paths if path.parent.name == word])
        others = read_clips([path for path in paths if path.parent.name != word])
        with tempfile.TemporaryDirectory() as folder:
            data, output = Path(folder, "words"), Path(folder, "mine.tflite")
            write_dataset(digits, word, data)
            for name in options.only:
                model, flags = CASES[name]
                source = options.shared / f"models/public/{model}.tflite"
                seconds = time_training(source, data, output, *flags, *options.flags.split())
                assert onert_train.load(output).labels == ["other", "wake"]
                heard, accepted = measure(name, output, words, others, noises)
                print(
                    f"| {name} | {word} | {seconds:.0f} | {heard:.1%} | {accepted:.1%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
