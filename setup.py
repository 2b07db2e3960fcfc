"""Builds the optional C extension; everything else is in pyproject.toml."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("onert_train/kernels/native")
# Free-threaded Python has no stable ABI, so there the extension is built for that version alone.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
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
            define_macros=[("Py_LIMITED_API", "0x030B0000")] * STABLE_ABI,
            py_limited_api=STABLE_ABI,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
