"""Controls the number of BLAS threads, which is a setting of the whole process."""

import threading
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _find_blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_library_threads(library: Any, threads: int) -> None:
    # From threadpoolctl 3.8 on, only the thread that first set OpenBLAS's count may change it,
    # unless that ownership is cleared.
    clear_owner = getattr(library, "clear_controlling_thread", lambda force: None)
    clear_owner(force=True)
    library.set_num_threads(threads)
    clear_owner(force=True)


class _BlasThreadLimit:
    """A context manager that limits BLAS to one thread, until `set_threads` says otherwise.

    Several threads may enter it. The last to exit restores the original thread counts.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_users = 0
        self._threads: int | None = None
        self._original_threads: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            self._num_users += 1
            if self._num_users == 1:
                self._original_threads = [library.num_threads for library in _find_blas_libraries()]
                self._threads = None
                self.set_threads(1)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._num_users -= 1
            if self._num_users == 0:
                libraries = _find_blas_libraries()
                for library, threads in zip(libraries, self._original_threads, strict=True):
                    _set_library_threads(library, threads)

    def set_threads(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            for library in _find_blas_libraries():
                _set_library_threads(library, threads)


BLAS_THREAD_LIMIT = _BlasThreadLimit()
