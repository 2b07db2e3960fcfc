"""Sets up .venv and runs the tests, on both backends. Arguments go to pytest."""

import sys

from environment import install, run

install("dev")
run("-m", "pytest", "--quiet", "--numprocesses", "2", *sys.argv[1:])
