"""Saves and resumes under a mesh, on CPUs that are read as accelerators are. Takes a folder."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import casckpt
from casckpt._state.frameworks.jax import devices

devices._HOST_PLATFORMS = ()
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compiled.append(event) if event.endswith("backend_compile_duration") else None
)


def under_a_mesh(folder):
    large = np.arange(2 * 3001 * 3001, dtype=np.int32).reshape(2, 3001, 3001)  # 34 MiB for each device.
    for kind in (AxisType.Explicit, AxisType.Auto):
        mesh = jax.make_mesh((min(2, jax.device_count()),), ("x",), axis_types=(kind,))
        rows, host = NamedSharding(mesh, P("x")), NamedSharding(mesh, P("x"), memory_kind="pinned_host")
        expected = {"large": large if kind is AxisType.Explicit else large[:, :9], "offloaded": large[:, :300]}
        for background in (True, False):
            with jax.set_mesh(mesh), casckpt.Run(f"{folder}/{kind}{background}", background=background) as run:
                state = jax.device_put(expected, {"large": rows, "offloaded": host})
                state |= {"keys": jax.device_put(jax.random.split(jax.random.key(1)), rows)}
                state |= {"weak": jax.numpy.asarray(1.5), "scalar": jax.numpy.int32(3)}
                compiled.clear()
                with jax.transfer_guard("disallow"):
                    run.save(1, state)
                    run.wait()
                assert len(compiled) <= 2, len(compiled)  # One for each device.
                resumed, loaded = dict(state), run.load()
                if kind is AxisType.Explicit:
                    resumed["large"] = jax.eval_shape(lambda x: x, state["large"])
                run.resume(resumed)
            for key, array in state.items():
                assert resumed[key].sharding.is_equivalent_to(array.sharding, array.ndim), (key, resumed[key].sharding)
            for tree in (resumed, loaded):
                assert all(np.array_equal(tree[key], expected[key]) for key in expected)
                assert np.array_equal(*(jax.random.key_data(each["keys"]) for each in (tree, state)))
                assert (tree["weak"], tree["weak"].weak_type, tree["scalar"]) == (1.5, True, 3)


def without_a_cpu_backend(folder):
    from jax._src import xla_bridge

    with casckpt.Run(folder) as run:
        run.save(1, {"array": jax.numpy.arange(3.0), "key": jax.random.key(1), "weak": jax.numpy.asarray(1.5)})
        run.wait()
        # As with JAX_PLATFORMS=cuda: the only backend goes by another name.
        backends = xla_bridge.backends()
        backends["cuda"] = backends.pop("cpu")
        jax.clear_caches()
        for cached in (xla_bridge.get_backend, xla_bridge.local_devices):
            getattr(cached, "cache_clear", lambda: None)()
        loaded = run.load()
    assert type(loaded["array"]) is np.ndarray and loaded["array"].tolist() == [0, 1, 2]
    assert loaded["key"] == jax.random.key(1) and loaded["weak"].weak_type


if __name__ == "__main__":
    under_a_mesh(f"{sys.argv[1]}/mesh")
    without_a_cpu_backend(f"{sys.argv[1]}/no-cpu")
