"""Compatibility with `onert_train`, the training tool of Samsung ONE, here called "upstream".

This package reads and writes upstream's files (raw data, checkpoints, circle+ settings), batches
data as upstream does, and reproduces its standard output. The formats must match exactly.
"""
