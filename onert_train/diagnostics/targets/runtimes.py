"""The runtimes that can run a model file on this machine, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from ...errors import import_extra
from ...kernels.arrays import Array

_MICRO_ARENA_BYTES = 1 << 30  # Only the pages that it uses take memory.


class Runtime(ABC):
    """A model that is loaded in a runtime. Arrays have the file's own shapes and types."""

    title: ClassVar[str]
    module: ClassVar[str]
    reads_circle: ClassVar[bool] = False

    @classmethod
    def import_module(cls) -> ModuleType:
        return import_extra(cls.module, "device", cls.title)

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec(cls.module.partition(".")[0]) is not None

    @abstractmethod
    def __init__(self, path: Path, threads: int) -> None: ...

    @abstractmethod
    def run(self, inputs: Sequence[Array], num_outputs: int) -> list[Array]:
        """Run the model once, from its initial state."""

    def print_arena(self) -> None:  # noqa: B027 - only some runtimes have an arena
        """Write the arena's size to standard error, if the runtime reports one."""


class LiteRT(Runtime):
    """Google's runtime, with its default delegate, XNNPACK."""

    title = "LiteRT"
    module = "ai_edge_litert.interpreter"

    def __init__(self, path: Path, threads: int) -> None:
        self._interpreter = self.import_module().Interpreter(str(path), num_threads=threads)
        self._interpreter.allocate_tensors()
        self._inputs = [detail["index"] for detail in self._interpreter.get_input_details()]
        self._outputs = [detail["index"] for detail in self._interpreter.get_output_details()]

    def run(self, inputs: Sequence[Array], num_outputs: int) -> list[Array]:
        self._interpreter.reset_all_variables()
        for index, array in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in self._outputs]


class Onert(Runtime):
    """Samsung ONE's runtime, with its CPU backend. It chooses its own threads."""

    title = "onert"
    module = "onert"
    reads_circle = True

    def __init__(self, path: Path, threads: int) -> None:
        # Its Python wrapper takes no integer inputs, so the bindings are used directly.
        bindings = self.import_module().native.libnnfw_api_pybind
        self._session = bindings.infer.nnfw_session(str(path), "cpu")
        self._session.set_prepare_config(bindings.prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
        self._session.prepare()

    def run(self, inputs: Sequence[Array], num_outputs: int) -> list[Array]:
        for position, array in enumerate(inputs):
            self._session.set_input(position, array)
        self._session.run()
        return [self._session.get_output(position).copy() for position in range(num_outputs)]


class TFLiteMicro(Runtime):
    """The runtime for microcontrollers, with its reference kernels."""

    title = "tflite-micro"
    module = "tflite_micro.python.tflite_micro.runtime"

    def __init__(self, path: Path, threads: int) -> None:
        interpreter_type = self.import_module().Interpreter
        self._interpreter = interpreter_type.from_bytes(
            path.read_bytes(), arena_size=_MICRO_ARENA_BYTES
        )

    def run(self, inputs: Sequence[Array], num_outputs: int) -> list[Array]:
        self._interpreter.reset()
        for position, array in enumerate(inputs):
            self._interpreter.set_input(array, position)
        self._interpreter.invoke()
        return [self._interpreter.get_output(position).copy() for position in range(num_outputs)]

    def print_arena(self) -> None:
        self._interpreter.print_allocations()


RUNTIMES: dict[str, type[Runtime]] = {"litert": LiteRT, "onert": Onert, "tflite-micro": TFLiteMicro}
