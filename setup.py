"""Builds the optional C extension; everything else is in pyproject.toml."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NATIVE = Path("onert_train/kernels/native")
# Free-threaded Python has no stable ABI, so there the extension is built for that version alone.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildWithZig(build_ext):
    """Builds the extension on Windows with the clang in the `ziglang` wheel.

    The kernels use the vector types of gcc and clang, which Microsoft's compiler lacks.
    """

    def build_extension(self, ext):
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        machine = "aarch64" if sysconfig.get_platform() == "win-arm64" else "x86_64"
        library = "python3" if STABLE_ABI else "python{}{}t".format(*sys.version_info)
        command = [sys.executable, "-m", "ziglang", "cc", f"--target={machine}-windows-gnu"]
        command += ["-shared", "-s", "-DMS_WIN64", f"-I{sysconfig.get_path('include')}"]
        command += [f"-D{name}={value}" for name, value in ext.define_macros]
        if not STABLE_ABI:
            command.append("-DPy_GIL_DISABLED=1")
        command += ext.extra_compile_args + ext.sources
        command += [Path(sys.base_prefix, "libs", f"{library}.lib"), "-o", output]
        if subprocess.run(command, check=False).returncode:
            raise CompileError("ziglang could not compile the C kernels")


setup(
    cmdclass={"build_ext": BuildWithZig} if sys.platform == "win32" else {},
    ext_modules=[
        Extension(
            "onert_train.kernels._native",
            sources=sorted(path.as_posix() for path in NATIVE.glob("*.c")),
            depends=sorted(path.as_posix() for path in NATIVE.rglob("*.h")),
            extra_compile_args=[
                "-O3",
                "-g0",
                "-pthread",
                "-ffp-contract=fast",
                "-fno-math-errno",
                "-fno-trapping-math",
                "-fno-wrapv",
                "-fvisibility=hidden",
            ],
            extra_link_args=["-pthread"],
            optional=True,
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
            py_limited_api=STABLE_ABI,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
