"""Sets up .venv, builds a small network, and trains it on handwritten digits."""

import sys

from environment import ROOT, install, run

install()
(ROOT / "out").mkdir(exist_ok=True)
run("examples/digits/build_model.py", "out/digits.circle")
flags = "--data", "examples/digits/digits.npz", "-o", "out/trained.circle"
run("-m", "onert_train", "out/digits.circle", *flags, *sys.argv[1:])
