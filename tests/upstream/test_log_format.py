"""Standard output has exactly upstream's format."""

import re

from tests.upstream.helpers import RAW_FILES, TRAINING_FLAGS

HEADER = """\
Model Filename m.circle
== training parameter ==
- learning_rate        = 0.01
- batch_size           = 8
- loss_info            = {loss = categorical crossentropy, reduction = sum over batch size}
- optimizer            = adam
- num_of_trainable_ops = 2
========================
"""


def test_standard_output_matches_upstream(cli, raw_dataset):
    flags = ["--epoch", 2, "--metric", 0, "--validation_split", 0.2, "--num_of_trainable_ops", 2]
    flags += ["-m", "-v", 1, "--output_sizes", "[0, 12]"]
    output = cli("--modelfile", "m.circle", *RAW_FILES, *TRAINING_FLAGS, *flags).out

    value = r": \[0\] \d\.\d{4}"
    separator = "=" * 35 + "\n"
    phases = ("MODEL_LOAD  ", "PREPARE     ", "EXECUTE     ")
    epoch = (
        rf"Epoch \d/2 - time: \d+\.\d{{3}}ms/step - loss{value} - categorical_accuracy{value} - "
        rf"val_loss{value} - val_categorical_accuracy{value}\n"
    )
    times = "".join(
        rf"{name} takes \d+\.\d{{4}} ms\n" for name in (*phases, "- Epoch 1     ", "- Epoch 2     ")
    )
    peaks = "".join(rf"- {name} takes \d+ kb\n" for name in phases)
    peak_tables = "".join(f"{measure}\n{peaks}{separator}" for measure in ("RSS", "HWM", "PSS"))
    pattern = re.escape(HEADER) + epoch * 2 + separator + times + separator + peak_tables
    assert re.fullmatch(pattern, output)
