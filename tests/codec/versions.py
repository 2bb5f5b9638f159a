"""Switches the codec between its C and its numpy version, for the tests that need one of them."""

from casckpt import _codec


def use_numpy(monkeypatch):
    monkeypatch.setattr(_codec, "_transforms", _codec.transforms)


def replace_sparse_encoder(monkeypatch, encode):
    """Puts `encode` in the place of `encode_sparse`, for the codec's callers and for its numpy version."""
    monkeypatch.setattr(_codec, "encode_sparse", encode)
