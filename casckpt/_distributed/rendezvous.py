"""Finds this process's ranks, and the key-value store through which torch.distributed or JAX brought them together."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from casckpt._base.errors import UsageError

WORLD = "world"


class KeyValueStore(Protocol):
    """For any thread. No call waits for another rank, and each raises RuntimeError once the store has gone."""

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...

    def delete(self, key: str) -> None: ...


@dataclass(frozen=True)
class Rendezvous:
    """Some ranks, and the way to their key-value store."""

    rank: int
    members: list[int]
    """Their ranks in the world."""
    connect: Callable[[], KeyValueStore]
    label: str = ""
    """Tells it from other groups that have the same `members`."""


class _TorchStore:
    def __init__(self, store: Any) -> None:
        # On rank 0 this may be the server, which then outlives `destroy_process_group`.
        self._original = store
        # A connection of its own is not held up while training waits for a key.
        self._store = store.clone() if hasattr(store, "clone") else store

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


class _JaxStore:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if str(error).startswith("NOT_FOUND"):
                return None
            raise

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)


def find_rendezvous(given: Any) -> Rendezvous | None:
    """None for a process that works alone. Neither framework is imported here: one in use already is."""
    if given is None or isinstance(given, Rendezvous):
        return given
    if isinstance(given, str) and given.strip().lower() == WORLD:
        return _torch_group(None) or _jax_group()
    if not isinstance(given, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        raise UsageError(
            f"group must be 'world', None or a torch process group that this rank belongs to, not {given!r:.100}"
        )
    return _torch_group(given)


def _torch_group(group: Any) -> Rendezvous | None:
    dist = sys.modules.get("torch.distributed")
    if not dist or not dist.is_available() or not dist.is_initialized() or dist.get_world_size(group) < 2:
        return None
    store = dist.distributed_c10d._get_default_store()
    members = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
    return Rendezvous(dist.get_rank(group), members, lambda: _TorchStore(store))


def some_torch_ranks(rank: int, ranks: int, label: str) -> Rendezvous | None:
    """For ranks that another party has numbered and given a common `label`."""
    if ranks < 2:
        return None
    store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    return Rendezvous(rank, list(range(ranks)), lambda: _TorchStore(store), label)


def _jax_group() -> Rendezvous | None:
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if not state or state.client is None or state.num_processes < 2:
        return None
    client = state.client
    return Rendezvous(sys.modules["jax"].process_index(), list(range(state.num_processes)), lambda: _JaxStore(client))
