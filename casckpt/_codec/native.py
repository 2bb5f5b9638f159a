"""Loads the C kernels. Without them, numpy and zstd do the same work more slowly."""

import os
from contextlib import suppress
from importlib import import_module
from typing import Any

kernels: Any = None
"""The module that _kernels.c defines, or None. Read it as `native.kernels`, since tests and the fuzzer replace it."""

if os.environ.get("CASCKPT_NO_KERNELS") != "1":
    with suppress(ImportError):  # It was installed without a compiler.
        kernels = import_module("casckpt._codec._kernels")

NATIVE = kernels is not None
