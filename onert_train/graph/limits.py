"""Bounds on untrusted models, far above real ones. docs/formats.md lists them."""

MAX_TENSORS = 1_000_000
MAX_BUFFERS = 2 * MAX_TENSORS
MAX_OPERATORS = 500_000
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1
MAX_WINDOW_CELLS = 2**20
MAX_PLANNED_BYTES = 256 * 2**30
