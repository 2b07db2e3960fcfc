"""BLAS's thread count, which the whole process shares."""

import threading
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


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
                    library.set_num_threads(threads)

    def use(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            for library in _libraries():
                library.set_num_threads(threads)


BLAS = _Blas()
