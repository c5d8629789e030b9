"""Builds lowerkit._C. Everything else is declared in pyproject.toml."""

import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup


def files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").rglob(pattern))


if sys.platform == "win32":
    compile_flags, link_flags = ["/std:c11", "/O2"], []
else:
    # No -march: instruction sets are chosen at run time.
    compile_flags = ["-std=c11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"]
    link_flags = ["-pthread"]

setup(
    ext_modules=[
        Extension(
            "lowerkit._C",
            sources=files("*.c"),
            depends=files("*.h"),
            include_dirs=["csrc", numpy.get_include()],
            define_macros=[
                ("Py_LIMITED_API", "0x030B0000"),
                ("_DEFAULT_SOURCE", "1"),
                ("_FILE_OFFSET_BITS", "64"),
            ],
            extra_compile_args=compile_flags,
            extra_link_args=link_flags,
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
