"""Jobs of jax.distributed, without torch. `launch` is for `tests.helpers.warm`, whose process has imported JAX."""

import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from casckpt import CasckptError, Keep, Run

TOTAL = 12
RULE = optax.adamw(0.01)


def placed(values, *axes):
    sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec(*axes))
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def fresh_state():
    weights = np.random.default_rng(0).normal(size=(64, 48)).astype(np.float32)
    params = {"w": placed(weights, "x"), "b": placed(np.zeros(48, jnp.bfloat16))}
    moments = jax.tree.map(lambda leaf: leaf if leaf.ndim else placed(np.asarray(leaf)), RULE.init(params))
    return {"params": params, "moments": moments, "key": jax.jit(jax.random.key)(placed(np.asarray(7, np.int32)))}


@jax.jit(donate_argnums=0)
def update(state):
    key, draw = jax.random.split(state["key"])
    batch = jax.random.normal(draw, (8, 64))
    grads = jax.grad(lambda params: jnp.mean((batch @ params["w"] + params["b"]) ** 2))(state["params"])
    changes, moments = RULE.update(grads, state["moments"], state["params"])
    return {"params": optax.apply_updates(state["params"], changes), "moments": moments, "key": key}


def train(store, remotes=(), after_step=lambda run, step: None):
    state = fresh_state()
    with Run(store, keep=Keep(last=2), remotes=remotes, every=4) as run:
        for step in range(run.resume(state) + 1, TOTAL + 1):
            state = update(state)
            if run.due(step):
                run.save(step, state)
            after_step(run, step)


def first(folder, rank):
    train(folder / "unbroken")

    with pytest.raises(SystemExit, match="143"), Run(folder / "stopped", every=1000) as run:
        for step in range(1, 1000):
            if (rank, step) == (1, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            if run.due(step):
                run.save(step, {"step": step, "rank": rank})
            if run.should_stop:
                break

    # Replicas need no shared disk. They are larger than one message.
    values = np.random.default_rng(1).normal(size=1_500_000).astype(np.float32)
    with Run(folder / f"disk{rank}") as run:
        with pytest.raises(CasckptError, match="a store that all ranks see"):
            run.save(1, fresh_state())
        run.save(1, {"replicas": placed(values), "own": values * rank})
        state = {"replicas": placed(np.zeros_like(values)), "own": None}
        run.resume(state)
    assert np.array_equal(state["replicas"], values) and np.array_equal(state["own"], values * rank)

    # With a remote, the processes take turns at pushing replicas.
    arrays = {f"{number}": placed(values[number::4]) for number in range(4)}
    with Run(folder / f"node{rank}", remotes=[folder / "replicas"]) as run:
        run.save(1, arrays)

    def kill(run, step):
        if step == 6:
            run.wait()
            multihost_utils.sync_global_devices("pushed")
            os.kill(os.getpid(), signal.SIGKILL)

    train(folder / f"lost{rank}", [folder / "remote"], kill)


def second(folder, rank):
    train(folder / f"empty{rank}", [folder / "remote"])


def reshard(folder, rank):
    state = fresh_state()
    with Run(folder / "unbroken", "resharded") as run:
        run.resume(state, "main:latest")
        assert len(state["params"]["w"].sharding.device_set) == jax.device_count() == 2
        run.save(TOTAL, state)


def _as_rank(scenario, address, rank, ranks):
    sys.modules["torch"] = None
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, ranks, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    globals()[scenario](Path.cwd(), rank)
    jax.distributed.shutdown()


def launch(scenario, ranks):
    """Runs one of the functions above on that many processes, and returns their exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_as_rank, args=(scenario, address, rank, ranks)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(90)
    exit_codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return exit_codes
