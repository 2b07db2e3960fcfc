"""Runs the command line for `python -m onert_train`."""

from .cli import main

main()
