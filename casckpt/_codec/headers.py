"""The start of a stored chunk: the byte that names its encoding, and that encoding's header."""

import struct

RAW, ZSTD, PLANES, DELTA, SPARSE, STEPS = range(6)

PLANES_HEADER = struct.Struct("<BBBHHI")  # PLANES, width, mantissa, floor, coded planes, size of the raw part
DELTA_HEADER = struct.Struct("<BBBBI")  # DELTA, width, mantissa, context, size of the raw part
SPARSE_HEADER = struct.Struct("<BBI")  # SPARSE, width, size of the gaps' frame
STEPS_HEADER = struct.Struct("<BBI")  # STEPS, width, size of the raw part

FLOAT_LAYOUTS = {
    "float64": (8, 52),
    "float32": (4, 23),
    "float16": (2, 10),
    "bfloat16": (2, 7),
    "float8_e3m4": (1, 4),
    **dict.fromkeys(("float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"), (1, 3)),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), (1, 2)),
    "float8_e8m0fnu": (1, 0),
}
"""How a header names each float type: by its width in bytes, and the bits of its mantissa."""
