"""Sequence models: step times of Keras's RNN layers, and the gain of training through time.

It needs TensorFlow to convert the layers, and the `audio` extra to read the clips.
"""

import argparse
from pathlib import Path

import numpy as np

from onert_train import Data, Model, Settings, load

from .common import add_shared_option

TIME_STEPS = 50
FEATURES = 16
UNITS = 64

# DTLN is a streaming noise suppressor, which gives a mask for each frame's spectrum.
FRAME_LENGTH = 512
HOP_LENGTH = 128
NUM_BINS = FRAME_LENGTH // 2 + 1
FRAMES_PER_CLIP = 40
DTLN_STATE = "input_3=Identity_1"


def convert_rnn(kind: str, unroll: bool) -> Model:
    """Return a Keras classifier with one recurrent layer, converted to TFLite."""
    import tensorflow as tf

    layers = tf.keras.layers
    layer_type = layers.GRU if kind == "GRU" else layers.LSTM
    layer = layer_type(UNITS, unroll=unroll)
    if kind == "Bidirectional":
        layer = layers.Bidirectional(layer)
    inputs = layers.Input((TIME_STEPS, FEATURES), batch_size=1)
    model = tf.keras.Sequential([inputs, layer, layers.Dense(4, "softmax")])
    return load(tf.lite.TFLiteConverter.from_keras_model(model).convert())


def print_rnn_step_times() -> None:
    """Compare layers that were converted to a WHILE loop with unrolled ones."""
    rng = np.random.default_rng(0)
    data = Data(rng.normal(size=(512, TIME_STEPS, FEATURES)), rng.integers(0, 4, 512))

    def time_step(model: Model) -> float:
        history = model.fit(data, Settings(epochs=8, learning_rate=1e-3))
        return float(np.median([epoch.ms_per_step for epoch in history.epochs]))

    print("| Layer | As a loop, ms a step | Unrolled |\n|---|--:|--:|")
    for kind in "GRU", "LSTM", "Bidirectional":
        looped = convert_rnn(kind, unroll=False)
        unrolled = convert_rnn(kind, unroll=True)
        print(f"| {kind} | {time_step(looped):.1f} | {time_step(unrolled):.1f} |")


def read_spectrograms(folder: Path, classes: list[str]) -> np.ndarray:
    """Return the complex spectrogram of each clip's loudest part, all scaled to one loudness."""
    import soundfile

    spectrograms = []
    for path in sorted(path for name in classes for path in (folder / name).iterdir()):
        audio, _ = soundfile.read(path)
        frames = np.lib.stride_tricks.sliding_window_view(audio, FRAME_LENGTH)[::HOP_LENGTH]
        start = np.convolve(frames.var(axis=1), np.ones(FRAMES_PER_CLIP), "valid").argmax()
        loudest = frames[start : start + FRAMES_PER_CLIP]
        spectrograms.append(np.fft.rfft(loudest * 0.05 / loudest.std()))
    return np.array(spectrograms)


def mix_with_noise(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the magnitudes of calls and cries in noise, and the ratio masks that remove it."""
    rng = np.random.default_rng(0)
    signal = rng.choice(read_spectrograms(folder, ["dog_bark", "rooster", "baby_cry"]), count)
    noise = rng.choice(read_spectrograms(folder, ["rain", "helicopter", "sea_waves"]), count)
    return abs(signal + noise), abs(signal) / (abs(signal) + abs(noise))


def print_dtln_errors(shared: Path) -> None:
    """Compare training on single frames with backpropagation through time."""
    published = load(shared / "models/public/dtln_model_1.tflite")
    x, y = mix_with_noise(shared / "data/esc10/train", 512)
    test = Data(*mix_with_noise(shared / "data/esc10/val", 128))
    streaming = Settings(state=DTLN_STATE, loss="mse")
    print("\n| DTLN | Held-out error of its masks |\n|---|--:|")
    print(f"| As published | {published.evaluate(test, streaming).loss:.4f} |")
    frames = Data(x.reshape(-1, NUM_BINS), y.reshape(-1, NUM_BINS))
    for title, data, batch_size in (
        ("Trained on single frames", frames, 16 * FRAMES_PER_CLIP),
        ("Trained through time", Data(x, y), 16),
    ):
        model = published.copy()
        settings = Settings(state=DTLN_STATE, loss="mse", batch_size=batch_size, learning_rate=1e-3)
        model.fit(data, settings)
        print(f"| {title} | {model.evaluate(test, streaming).loss:.4f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_option(parser)
    shared = parser.parse_args().shared
    print_rnn_step_times()
    print_dtln_errors(shared)


if __name__ == "__main__":
    main()
