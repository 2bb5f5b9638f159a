"""Finds this process's ranks, and the key-value store through which torch.distributed or JAX brought them together."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from casckpt._base.errors import UsageError
from casckpt._distributed.coordinator import framework_with_ranks

WORLD = "world"


class KeyValueStore(Protocol):
    """A store that any thread may use. No call waits for another rank. Each raises RuntimeError once it has gone."""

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
    """The `KeyValueStore` of torch.distributed."""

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
    """The `KeyValueStore` of jax.distributed."""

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


def find_rendezvous(group: Any) -> Rendezvous | None:
    """Returns the ranks that `Run`'s argument `group` names, or None for a process that works alone."""
    if group is None or isinstance(group, Rendezvous):
        return group
    dist: Any = sys.modules.get("torch.distributed")
    is_world = isinstance(group, str) and group.strip().lower() == WORLD
    if not is_world and not isinstance(group, getattr(dist, "ProcessGroup", ())):
        raise UsageError(
            f"group must be 'world', None or a torch process group that this rank belongs to, not {group!r:.100}"
        )
    if not (framework := framework_with_ranks()):
        return None
    if framework == "jax":
        state = sys.modules["jax._src.distributed"].global_state
        rank, client = sys.modules["jax"].process_index(), state.client
        return Rendezvous(rank, list(range(state.num_processes)), lambda: _JaxStore(client)) if is_world else None
    group = dist.group.WORLD if is_world else group
    return torch_rendezvous(dist.get_rank(group), dist.get_process_group_ranks(group))


def torch_rendezvous(rank: int, members: list[int], label: str = "") -> Rendezvous | None:
    """Returns the way to some ranks of torch.distributed, or None if there is only one."""
    if len(members) < 2:
        return None
    store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    return Rendezvous(rank, members, lambda: _TorchStore(store), label)
