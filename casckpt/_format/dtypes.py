"""The element types that a store can hold. All are little-endian."""

from typing import TYPE_CHECKING, Any

from casckpt._base.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

FLOAT8 = (
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
    "float8_e4m3",
    "float8_e3m4",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
FLOATS = ("float64", "float32", "float16", "bfloat16", *FLOAT8)

ITEM_SIZES = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    **dict.fromkeys(FLOAT8, 1),
    "complex64": 8,
    "complex128": 16,
}

_FLOAT_ALIASES = {
    **{alias: f"float{bits}" for bits in (16, 32, 64) for alias in (f"fp{bits}", f"f{bits}")},
    "bf16": "bfloat16",
    "half": "float16",
    "double": "float64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def parse_float_dtype(given: object) -> str:
    """Returns the name of a float type that a user wrote as `BF16`, `fp32`, `torch.bfloat16` or `numpy.float16`."""
    text = str(getattr(given, "__name__", given)).strip().lower().rpartition(".")[2]
    name = _FLOAT_ALIASES.get(text, text)
    if name in FLOATS:
        return name
    if name in ("fp8", "float8"):
        raise UsageError(f"{given!r} is ambiguous: write float8_e4m3fn or float8_e5m2")
    raise UsageError(f"{given!r} is not a float type: write bf16, fp16, fp32 or fp64")


def numpy_dtype(name: str) -> "np.dtype[Any]":
    # Imported here so that listing a store does not wait for numpy, nor loading float32 for ml_dtypes.
    import numpy as np

    if name != "bfloat16" and name not in FLOAT8:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))
