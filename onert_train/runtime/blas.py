"""BLAS's thread count, which the whole process shares."""

import threading
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(library: Any, threads: int) -> None:
    """From threadpoolctl 3.8 on, only the thread that first set OpenBLAS's count may change it."""
    let_go = getattr(library, "clear_controlling_thread", lambda force: None)
    let_go(force=True)
    library.set_num_threads(threads)
    let_go(force=True)


class _Blas:
    """Inside `with`, it has one thread. The last to leave gives it its own count back."""

    def __init__(self) -> None:
        self._lock, self._users, self._threads = threading.Lock(), 0, 0
        self._own: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._own, self._threads = [library.num_threads for library in _libraries()], 0
                self.use(1)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for library, threads in zip(_libraries(), self._own, strict=True):
                    _set_threads(library, threads)

    def use(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            for library in _libraries():
                _set_threads(library, threads)


BLAS = _Blas()
