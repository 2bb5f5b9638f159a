"""Turns chunks into fewer bytes and back, losslessly. docs/contributing/codec.md defines the encodings.

Any thread may call these functions, and every result belongs to the caller.
"""

from casckpt._codec.decoding import decode, decode_chains, is_delta
from casckpt._codec.encoding import encode, encode_all, encode_delta, has_delta
from casckpt._codec.links import advance, advance_all, checksums, encode_sparse, is_sparse
from casckpt._codec.native import NATIVE

__all__ = [
    "NATIVE",
    "advance",
    "advance_all",
    "checksums",
    "decode",
    "decode_chains",
    "encode",
    "encode_all",
    "encode_delta",
    "encode_sparse",
    "has_delta",
    "is_delta",
    "is_sparse",
]
