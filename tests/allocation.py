"""An assertion on how much memory a block of test code allocates."""

import tracemalloc
from contextlib import contextmanager


@contextmanager
def assert_allocates_under(limit_mb):
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
        assert peak < limit_mb << 20
    finally:
        tracemalloc.stop()
