"""JAX, flax and optax state."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.core import freeze
from flax.training.train_state import TrainState

import casckpt
from tests.helpers.versions import version_of

pytestmark = pytest.mark.usefixtures("quick_compiling")


@pytest.fixture
def run(tmp_path):
    with casckpt.Run(tmp_path) as run:
        yield run


def save(run, state, step=1):
    run.save(step, state)
    run.wait()


def fingerprint(leaf):
    if not isinstance(leaf, jax.Array):
        return leaf
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    values = jax.random.key_data(leaf) if is_key else leaf
    return leaf.shape, leaf.dtype, not is_key and leaf.weak_type, np.asarray(values).tobytes()


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert list(map(fingerprint, jax.tree.leaves(a))) == list(map(fingerprint, jax.tree.leaves(b)))


def test_every_bit_pattern_survives_alone_and_after_a_similar_step(run):
    names = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float32", "complex64", "uint32"]
    raw = np.arange(1 << 16, dtype=np.uint16)
    for step in (1, 2):
        raw[::97] += step - 1
        state = {name: jnp.array(raw.view(getattr(jnp, name))) for name in names}
        state["bool"] = jnp.array(raw % 3 == 0)
        save(run, state, step)
        assert_same(run.load(step), state)


def test_keys_weak_types_and_shapes(run):
    def build(seed):
        return {
            "key": jax.random.key(seed),
            "keys": jax.random.split(jax.random.key(seed, impl="rbg"), 3),
            "raw key": jax.random.PRNGKey(seed),
            "weak": [jnp.asarray(seed + 0.5), jnp.asarray(seed), jnp.full((2, 2), seed + 0.25)],
            "shapes": (jnp.float32(seed), jnp.zeros((0, 4)), jnp.array([seed > 0]), None),
        }

    save(run, build(1))
    assert_same(run.load(), build(1))
    for template in (build(0), jax.eval_shape(lambda: build(0))):
        run.resume(template)
        assert_same(template, build(1))


@struct.dataclass
class Average:
    value: jax.Array
    decay: float = struct.field(pytree_node=False)


def test_a_train_state_continues_exactly_though_its_buffers_are_donated(run):
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0.0, 9)))

    def build():
        parameters = freeze({"dense": {"kernel": jnp.ones((300, 300)), "bias": jnp.zeros(300, jnp.bfloat16)}})
        train = TrainState.create(apply_fn=jnp.dot, params=parameters, tx=rule)
        return {"train": train, "average": Average(jnp.zeros(2), 0.9)}

    def update(state):
        train = state["train"].apply_gradients(grads=jax.tree.map(jnp.cos, state["train"].params))
        return {"train": train, "average": state["average"].replace(value=state["average"].value + 1)}

    step = jax.jit(update, donate_argnums=0)
    state = step(build())
    run.save(1, state)
    expected = step(step(state))
    run.wait()
    resumed = build()
    run.resume(resumed)
    assert_same(step(step(resumed)), expected)
    assert run.load(only="train.opt_state.1.0.count")["train"]["opt_state"][1][0]["count"] == 1


def test_a_shared_template_is_not_changed_and_its_uses_part(run):
    ones = jnp.ones(5000)
    save(run, {"params": {"w": ones}, "ema": {"w": ones * 2}, "tied": {"w": ones}})
    shared = {"w": jnp.zeros(5000)}
    state = {"params": shared, "ema": shared, "tied": {"w": jnp.zeros(5000)}}
    run.resume(state)
    state = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)(state)
    assert [tree["w"][0] for tree in (state["params"], state["ema"], state["tied"], shared)] == [2, 3, 2, 0]


def nnx_training(seed):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 3, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


@nnx.jit
def nnx_step(model, optimizer):
    gradients = nnx.grad(lambda model: model(jnp.ones((2, 3))).sum())(model)
    optimizer.update(*[model] * (version_of("flax") >= (0, 11)), gradients)


def test_nnx_objects_are_restored_in_place(run):
    original, fresh = nnx_training(1), nnx_training(2)
    nnx_step(*original)
    save(run, {"model": original[0], "optimizer": original[1]})
    run.resume({"model": fresh[0], "optimizer": fresh[1]})
    nnx_step(*original)
    nnx_step(*fresh)
    assert_same(nnx.state(fresh), nnx.state(original))


def test_an_nnx_state_with_integer_keys(run):
    saved = nnx.state(nnx_training(1)[0])
    save(run, {"model": saved})
    state = {"model": nnx.state(nnx.eval_shape(lambda: nnx_training(2)[0]))}
    run.resume(state)
    assert_same(state["model"], saved)
    assert_same(*(jax.tree.leaves(tree["layers"][2]["kernel"]) for tree in (run.load()["model"], saved)))


def test_differences_are_listed(run):
    parameters = {"w": jnp.ones(2), "b": jnp.ones(2)}
    save(run, {"params": parameters, "rule": optax.adam(0.1).init(parameters), "key": jax.random.key(0)})
    state = {
        "params": {"w": jnp.ones(3)},
        "rule": optax.sgd(0.1).init(parameters),
        "key": jax.random.PRNGKey(0),
    }
    with pytest.raises(casckpt.CasckptError) as raised:
        run.resume(state)
    for line in ("params.w has shape (3,)", "params.b is in the", "rule.0.mu is in the", "typed key"):
        assert line in str(raised.value)


def test_a_deleted_array_is_refused(run):
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(casckpt.CasckptError, match=r"state\['w'\].*donated"):
        run.save(1, {"w": array})


SHARDED = """
import sys
sys.modules["torch"] = None  # Importing it now fails, as if it were not installed.
import casckpt, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

values = np.arange(1024 * 1100, dtype=np.float32).reshape(1024, 1100)  # Half of it is over a chunk.
specs = [P("x", "y"), P("x"), P(None, "x"), P()]

def start(devices, seed):
    mesh = Mesh(np.array(jax.devices()[:devices]).reshape(2, -1), ("x", "y"))
    state = {"keys": jax.random.split(jax.random.key(seed), 4), "weak": jax.numpy.full(4, seed / 2)}
    return jax.device_put(state, NamedSharding(mesh, P("x"))), [NamedSharding(mesh, spec) for spec in specs]

with casckpt.Run(sys.argv[1]) as run:
    saved, shardings = start(4, 7)
    run.save(1, saved | {"all": [jax.device_put(values, each) for each in shardings for _ in specs]})
with casckpt.Run(sys.argv[1]) as run:
    state, shardings = start(2, 0)
    state["all"] = [jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=each) for each in shardings * 4]
    run.resume(state)
assert [array.sharding for array in state["all"]] == shardings * 4
assert all(np.array_equal(array, values) for array in state["all"])
assert state["keys"].sharding == state["weak"].sharding == shardings[1]
assert state["weak"].weak_type and state["weak"].tolist() == [3.5] * 4
assert np.array_equal(jax.random.key_data(state["keys"]), jax.random.key_data(saved["keys"]))
"""


def test_arrays_saved_on_four_devices_resume_on_two_without_torch(tmp_path):
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "-c", SHARDED, tmp_path], env=os.environ | flags, check=True)
    with casckpt.Run(tmp_path) as run:
        whole = run.load(only="all.0")["all"][0]
    assert np.array_equal(whole.ravel(), np.arange(whole.size))


def test_without_a_framework_its_tensors_load_as_numpy(run, tmp_path):
    torch = pytest.importorskip("torch")

    save(run, {"torch": torch.ones(2, dtype=torch.bfloat16), "jax": jnp.ones(2), "size": torch.Size([3])})
    script = """
import sys
sys.modules["torch"] = sys.modules["jax"] = None
import casckpt
with casckpt.Run(sys.argv[1]) as run:
    loaded = run.load()
print(loaded.pop("size"), *(f"{type(v).__name__} {v.dtype} {v.tolist()}" for v in loaded.values()))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed == "(3,) ndarray bfloat16 [1.0, 1.0] ndarray float32 [1.0, 1.0]\n"
