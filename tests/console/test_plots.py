"""`--plot`."""

import warnings

import numpy as np

from tests.support import blobs, require


def test_letters_that_the_font_lacks_get_one_note_and_no_python_warning(cli, project):
    require("matplotlib")
    x, y = blobs()
    np.savez("named.npz", x=x, y=np.array(["猫", "狗", "鸟"])[y])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = cli("eval", "m.tflite", "--data", "named.npz", "--plot", "p.png").out
    assert out.count("font lacks") == 1
    assert (project / "p.png").exists()
