"""Size limits for untrusted model files, far above real models.

docs/reference/limits.md lists them.
"""

MAX_TENSORS = 1_000_000
MAX_BUFFERS = 2 * MAX_TENSORS
MAX_OPERATORS = 500_000
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1
MAX_WINDOW_ELEMENTS = 2**20  # Elements in a convolution or pooling window.
MAX_PLANNED_BYTES = 256 * 2**30
MAX_UNROLLED_OPERATORS = 200_000  # Operators after unrolling all loops and time steps.
MAX_DYNAMIC_LOOP_OPERATORS = 500_000  # Operators run by a loop whose length depends on the sample.
MAX_CALL_DEPTH = 32
MAX_ITERATIONS = 10_000  # Iterations of one loop, and time steps of one sample.
