"""The store in data/format-1 has to open in every release. When a test here fails, the code is what must change."""

import random
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

from casckpt import CasckptError, Run, Store
from tests.data import format_1_values as values
from tests.helpers.second_reader import SecondReader

ORIGINAL = Path(__file__).parents[1] / "data" / "format-1"
RUNS = ["files", "main", "objects", "partial", "ranks", "rounded", values.FORK]
TAGS = {"was-10": 10, "was-30": 30, "moved": 25}
KINDS = """numpy numpy.scalar torch jax jax.key bytes module scheduler loader object nnx optimizer random.Random
    numpy.Generator numpy.RandomState torch.Generator OrderedDict Counter defaultdict fields pytree deque bytearray
    range enum path numpy.dtype torch.dtype torch.device torch.qscheme torch.Size torch.sparse torch.quantized code
    absent file"""

pytestmark = [
    pytest.mark.usefixtures("without_syncing"),
    pytest.mark.filterwarnings("ignore:.*(quantiz|[sS]parse).*:UserWarning"),
]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ORIGINAL, tmp_path / "store")


def exact(tree):
    """Compares equal only where every type, order and bit does."""
    if isinstance(tree, np.ndarray | np.generic):
        return type(tree), tree.dtype, tree.shape, tree.tobytes()
    if type(tree) is dict:
        return [(repr(key), exact(value)) for key, value in tree.items()]
    return list(map(exact, tree)) if type(tree) is list else repr(tree)


def test_it_has_every_encoding_dtype_node_and_kind():
    reader = SecondReader(ORIGINAL)
    bodies = [manifest.body for run in RUNS for manifest in reader.manifests(run)]
    for body in bodies:
        reader.tree(body)
    assert reader.codes == set(range(10)) and reader.kinds == set(KINDS.split())
    assert {row[0] for body in bodies for row in body["tensors"]} == set(values.DTYPES)
    assert any(spans for body in bodies for *_, spans in body["files"])

    chunks = [stored for stored, _, _ in reader.chunks.values()]
    layouts = {(values.dtype_of(name).itemsize, mantissa) for name, mantissa in values.MANTISSAS.items()}
    planes = [stored for stored in chunks if stored[0] == 2]
    assert {stored[0] for stored in chunks} == {0, 1, 2, 3}
    assert {tuple(stored[1:3]) for stored in planes} == {layout for layout in layouts if layout[0] > 1}
    assert any(any(stored[3:5]) for stored in planes) and any(any(stored[5:7]) for stored in planes)
    deltas = {(*layout, context) for layout in layouts for context in range(3 if layout[0] < 4 else 2)}
    assert {tuple(stored[1:4]) for stored in chunks if stored[0] == 3} == deltas


def test_it_verifies_and_loads_exactly(folder, each_version):
    store = Store(folder)
    verified = store.verify()
    assert (verified.checked, verified.damaged, store.runs()) == (10, (), RUNS)
    for step in (10, 20, 30, 25):
        assert exact(store.load(step)) == exact(values.state(step))
    first, second, equal = store.load()["tied"]
    assert first is second is not equal


def test_its_history(folder):
    store = Store(folder)
    listed = store.ls(run="main")
    assert [(info.step, info.parent, info.abandoned) for info in listed] == [
        (10, None, False),
        (20, "main:10", False),
        (30, "main:20", True),
        (25, "main:20", False),
    ]
    assert {tag: info.step for info in listed for tag in info.tags} == TAGS
    assert (store.info().step, store.info().config, store.info("best").metrics) == (25, values.CONFIG, {"loss": 2.0})
    assert (store.info(run=values.FORK).parent, store.load(run=values.FORK)) == ("main:20", {"step": 21})


def test_its_rounded_partial_and_sharded_steps(folder):
    store = Store(folder)
    assert exact(store.load(run="rounded")) == exact({"moments": values.moments(exact=False), "step": 1})
    assert exact(store.load(run="partial", only="moments")) == exact({"moments": values.moments(exact=True)})
    assert store.info(run="rounded").precision == {"moments": "bfloat16"}
    with pytest.raises(CasckptError, match="only"):
        store.load(run="partial")
    loaded = store.load(run="ranks")
    assert exact(loaded["sharded"].numpy()) == exact(values.sharded())
    assert (store.info(run="ranks").ranks, loaded["own"]) == (2, {"rank": [0, 1], "extra": [None, "one"]})


def test_its_files(folder, tmp_path):
    Store(folder).restore(1, out := tmp_path / "out", run="files")
    for name, data in values.files().items():
        if data is None:
            assert list((out / name).iterdir()) == []
        else:
            assert ((out / name).read_bytes(), bool((out / name).stat().st_mode & 0o100)) == (data, ".sh" in name)


def test_its_objects_resume(folder):
    def described(state):
        python, legacy, generator, of_torch = state["generators"]
        return {
            "values": {name: repr(value) for name, value in state["values"].items()},
            "torch": [repr(state[name].state_dict()) for name in ("module", "optimizer")],
            "counts": [each.n for each in state["counting"]],
            "generators": [python.getstate(), legacy.get_state()[1].tolist(), generator.bit_generator.state],
            "seed": of_torch.initial_seed(),
            "nnx": repr(jax.tree.leaves(state["nnx"].weight)),
        }

    state = values.objects(1)
    with Run(folder, "objects") as run:
        assert run.resume(state) == 1
    assert described(state) == described(values.objects(2))


def test_a_run_goes_on_from_it(folder, each_version):
    state = values.state(0)
    with Run(folder, config=values.CONFIG) as run:
        assert run.resume(state) == 25
        assert exact(state) == exact(values.state(25))
        assert random.getstate()[1] == (*values.twister(5), 5)
        assert (tuple(np.random.get_state()[1]), torch.initial_seed()) == (values.twister(6), 7)
        state["drifting"]["float32"][0].view("u4")[::3] += 1
        run.save(40, state)
    store = Store(folder)
    store.rm(10, 20, 30)
    assert store.verify().damaged == () and store.info().parent == "main:25"
    assert exact(store.load(40)) == exact(state) and exact(store.load(25)) == exact(values.state(25))


def test_the_documented_format_is_enough_to_read_it():
    reader = SecondReader(ORIGINAL)
    assert [manifest.record["step"] for manifest in reader.manifests("main")] == [10, 20, 30, 25]
    assert (reader.tags("main"), reader.best("main")) == (TAGS, 20)
    for record, body in reader.manifests("main"):
        expected = values.state(record["step"])
        expected["inline"][-1] = np.array(-3, "i1")
        expected["containers"] = [{"b": 1, "a": 2}, {"a": 2, "b": 1, "c": 1}, {"a": [1]}, [1, 2], b"ab", (1, 9, 2)]
        expected["containers"].append("float16")
        assert exact(reader.tree(body)) == exact(expected)
        assert reader.tree(body, "config") == values.CONFIG
    files, _, _, partial, ranks, rounded, fork = (reader.manifests(run)[-1].body for run in RUNS)
    assert reader.files(files) == values.files()
    assert exact(reader.tree(partial)) == exact({"moments": values.moments(exact=True)})
    assert exact(reader.tree(rounded)["moments"]) == exact(values.moments(exact=False))
    own = {"rank": [0, 1], "extra": [None, "one"]}
    assert exact(reader.tree(ranks)) == exact({"sharded": values.sharded(), "own": own})
    assert reader.tree(fork) == {"step": 21}
