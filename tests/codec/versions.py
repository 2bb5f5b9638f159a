"""Switches the codec between its C and its numpy version, for the tests that need one of them."""

import pytest

from casckpt import _codec
from casckpt._codec import links, native

KERNELS = native.kernels
needs_kernels = pytest.mark.skipif(not KERNELS, reason="the C kernels are not in use")


def use_kernels(monkeypatch, kernels):
    """`kernels` is a build of _kernels.c, or None for numpy."""
    monkeypatch.setattr(native, "kernels", kernels)


def use_numpy(monkeypatch):
    use_kernels(monkeypatch, None)


def replace_sparse_encoder(monkeypatch, encode):
    """Puts `encode` in the place of `encode_sparse`, for the codec's callers and for its numpy version."""
    monkeypatch.setattr(_codec, "encode_sparse", encode)
    monkeypatch.setattr(links, "encode_sparse", encode)
