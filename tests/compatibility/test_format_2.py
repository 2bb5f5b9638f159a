"""The stores in data/format-2 have to open in every release. When a test here fails, the code is what must change."""

import collections
import enum
import io
import json
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from casckpt import CasckptError, Keep, Run, Store
from casckpt._backends.folder import FolderBackend
from tests.data import format_2_values as values
from tests.helpers.dtensors import DTensor
from tests.helpers.launching import launch
from tests.helpers.runs import size_of, steps_in
from tests.helpers.second_reader import SecondReader

ORIGINAL = Path(__file__).parents[1] / "data" / "format-2"
COMPACT_STEPS = [("compact", 1), ("compact", 2), ("compact-copy", 3)]
RUNS = ["compact", "compact-copy", "compact-dcp", "compact-file", "deep", "flawed", "flax", "main", "objects"]
RUNS += ["packed", "pushed", "scored"]
SCORED = {1: {"loss": 0.5, "kept": 1, "added": 2}, 2: {"loss": 2.0, "late": 4}}
NEW_KINDS = {"scalars", "instance", "torch.subclass", "torch.shard", "packed"}
COLUMNS = {"rows", "runs", "mixed", "picked", "records"}
METAS = {
    "numpy": ["strides", "stacked"],
    "torch": ["strides", "device", "mantissa_bits", "moment"],
    "file": ["tied", "views", "mantissa_bits", "moment"],
    "module": ["sample", "peft"],
    "object": [2],
    "nnx": ["classes"],
    "optimizer": ["names", "strides", "sample"],
    "fields": ["class"],
    "enum": ["class"],
    "instance": ["class", "number"],
    "torch.subclass": ["class", "number", "shape", "strides", "dtype", "requires_grad"],
    "packed": ["list", "tuple", "set", "frozenset", "dict"],
    "runs": ["list", "tuple", "dict"],
    "records": ["kind", "class"],
}

pytestmark = [
    pytest.mark.usefixtures("without_syncing"),
    pytest.mark.filterwarnings("ignore:.*(is suspect|tensors that are in no file)"),
]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ORIGINAL / "store", tmp_path / "store")


@pytest.fixture
def nodes(tmp_path):
    return [shutil.copytree(ORIGINAL / name, tmp_path / name) for name in ("node0", "node1")]


def exact(tree, bare=False):
    """Compares equal only where every type, order and bit does. `bare` is for a reader that knows no classes."""
    kind = None if bare else type(tree)
    if isinstance(tree, DTensor):
        return kind, tree.shape, tree.placements, exact(tree.to_local())
    if isinstance(tree, torch.Tensor) and not isinstance(tree, values.Scaled):
        dtype = values.dtype_of(str(tree.dtype).removeprefix("torch."))
        return kind, exact(tree.detach().contiguous().view(torch.uint8).numpy().view(dtype), bare=True)[1]
    if isinstance(tree, np.ndarray | np.generic):
        return kind, (tree.dtype, tree.shape, tree.tobytes())
    if isinstance(tree, enum.Enum):
        return exact(tree.value) if bare else tree
    if hasattr(tree, "state_dict"):
        return exact(tree.state_dict(), bare)
    if isinstance(tree, dict):
        return kind, [(repr(key), exact(value, bare)) for key, value in tree.items()]
    if hasattr(tree, "_asdict") or hasattr(tree, "__dict__"):
        return kind, exact(tree._asdict() if isinstance(tree, tuple) else vars(tree), bare)[1]
    if isinstance(tree, list | tuple | collections.deque):
        return kind, type(tree) is tuple, [exact(item, bare) for item in tree]
    return (type(tree), sorted(tree)) if isinstance(tree, set | frozenset) else repr(tree)


def mode(stored):
    """Of a delta: its width, mantissa and context. Of a sparse one: its width, and the mode of the rest."""
    if stored[0] == 4:
        return "sparse", stored[1], mode(stored[6 + int.from_bytes(stored[2:6], "little") :])
    return tuple(stored[1:4]) if stored[0] == 3 else stored[0]


def test_it_has_all_that_format_2_added():
    reader, parts = SecondReader(ORIGINAL / "store"), SecondReader(ORIGINAL / "node0", ORIGINAL / "node1")
    manifests = [(reader, each) for run in RUNS for each in reader.manifests(run)]
    manifests += [(parts, each) for each in parts.manifests("main")]
    for its_reader, (_, body) in manifests:
        its_reader.tree(body)
    assert reader.kinds | parts.kinds >= NEW_KINDS | COLUMNS
    assert reader.metas | parts.metas >= {(kind, key) for kind, keys in METAS.items() for key in keys}

    layouts = {(values.dtype_of(name).itemsize, mantissa) for name, mantissa in values.MANTISSAS.items()}
    contexts = {1: range(3), 2: range(4), 4: range(2), 8: range(2)}
    sparse = {("sparse", width, (width, bits, context)) for width, bits in layouts for context in contexts[width]}
    sparse |= {("sparse", width, 0) for width in contexts}
    assert {mode(stored) for stored, _, _ in reader.chunks.values()} >= sparse | {(2, 10, 3), (2, 7, 3)}

    def depth(chunk):
        return 1 + depth(base) if (base := reader.chunks[chunk][2]) else 0

    assert set(map(depth, reader.chunks)) == set(range(33))

    records = [record for _, (record, _) in manifests]
    assert all(any(record[key] for record in records) for key in ("suspect", "incomplete", "in_parts"))
    assert {flaw for record in records for flaw in record["usual_flaws"].values()} == {1, 3, 4}
    pieces = [piece for _, (_, body) in manifests for row in body["tensors"] for piece in row[4]]
    assert {(len(piece), piece[-1]) for piece in pieces if len(piece) in (4, 6)} == {(4, 1), (4, 3), (6, 1)}
    assert {record["variant"][0] for record in records if record["precision"] == {"moments": "compact"}} == {"w", "r"}
    assert len(list(ORIGINAL.glob("store/steps/scored/0/*-score-*"))) == 3

    summarized, lone_packs = reader.summary()
    assert None in summarized.values() and lone_packs
    assert 0 < len(summarized) < len(records) - len(parts.manifests("main"))


def test_it_holds_nothing_but_a_stores_lasting_objects():
    tops = {path.relative_to(ORIGINAL).parts[1] for path in ORIGINAL.glob("*/*")}
    assert tops == {"format", "packs", "steps", "summary"}
    assert [path.name for path in ORIGINAL.glob("*/format/*")] == ["casckpt-2"] * 3
    assert all((run / "header").is_file() for run in ORIGINAL.glob("*/steps/*"))


def test_it_verifies_and_loads_exactly(folder, each_version):
    store = Store(folder)
    verified = store.verify()
    assert (verified.checked, verified.damaged, store.runs()) == (52, (), RUNS)
    for step in values.CHAIN_STEPS:
        assert exact(store.load(step)) == exact(values.chains(step))
    assert steps_in(folder, "deep") == values.DEEP_STEPS
    for step in 1, 5, 33:
        assert exact(store.load(step, run="deep")) == exact(values.deep(step))
    for run, step in COMPACT_STEPS:
        assert exact(store.load(step, run=run)) == exact({"optimizer": values.adam(step)})
        assert store.info(step, run=run).precision == {"moments": "compact"}
    assert exact(store.load(run="compact-dcp")["optimizer"]["state"]["0"]) == exact(values.adam(5)["state"][0])
    for step in 1, 3:
        assert exact(store.load(step, run="flawed")) == exact(values.flawed(step))


def test_its_compact_file(folder, tmp_path):
    Store(folder).restore(4, tmp_path / "out", run="compact-file")
    with zipfile.ZipFile(path := tmp_path / "out" / "optimizer.pt") as archive:
        assert archive.testzip() is None
    assert exact(torch.load(path, weights_only=True)) == exact(values.in_a_file(4))
    with_views = Store(folder).open(4, run="compact-file")
    assert any(name.endswith("views.1") for name in with_views) and any(name.endswith("tied.1") for name in with_views)


def test_its_suspect_steps_and_scores(folder):
    store = Store(folder)
    assert [bool(info.suspect) for info in store.ls(run="flawed")] == [False, False, True, True]
    assert [store.info(ref, run="flawed").step for ref in ("healthy", "best")] == [2, 2]
    assert {info.step: info.metrics for info in store.ls(run="scored")} == SCORED
    assert store.info("best", run="scored").step == 1


def test_its_usual_flaws_are_still_no_alarm(folder):
    with Run(folder, "flawed") as run:
        assert run.resume(values.flawed(0), "healthy") == 2
        run.save(5, values.flawed(2))
        run.save(6, values.flawed(6))
    assert [bool(Store(folder).info(step, run="flawed").suspect) for step in (5, 6)] == [False, True]


def test_its_summary_spares_reading_the_records(folder, monkeypatch):
    from_records, read, get = Store(folder).ls(run="deep"), [], FolderBackend.get
    monkeypatch.setattr(FolderBackend, "cheap_reads", False)
    monkeypatch.setattr(FolderBackend, "get", lambda self, name, *span: read.append(name) or get(self, name, *span))
    assert list(Store(folder).ls(run="deep")) == list(from_records)
    assert any(name.startswith("summary/") for name in read) and len(read) < len(from_records) / 2


def test_its_packed_containers_resume(folder):
    state = dict.fromkeys(values.packed())
    with Run(folder, "packed") as run:
        assert run.resume(state) == 1
        assert exact(run.load(), bare=True) == exact(values.packed(), bare=True)
    assert exact(state) == exact(values.packed())
    assert state["picked"][0][1] is state["picked"][1][0] and state["deque"].maxlen == 2000


def test_its_objects_resume(folder, tmp_path):
    state, expected = values.objects(1), values.objects(2)
    with Run(folder, "objects") as run:
        assert run.resume(state) == 1
    assert exact(state) == exact(expected)
    (moments,) = state["optimizer"].state.values()
    assert moments["helper"] is moments["again"] and state["settings"].curve is abs
    assert state["layouts"][0].flags.f_contiguous
    assert state["layouts"][1].stride() == moments["buffer"].stride() == (1, 3)

    Store(folder).export(1, out := tmp_path / "adapter", only="module", format="peft", run="objects")
    assert json.loads((out / "adapter_config.json").read_text()).items() >= values.ADAPTER.items()
    (weight,) = expected["module"].parameters()
    exported = safetensors.torch.load_file(out / "adapter_model.safetensors")
    assert exact(exported) == exact({"base_model.model.layer.lora_A.weight": weight.data})


def test_its_flax_optimizer_resumes(folder):
    pytest.importorskip("flax")
    optimizer = values.flax_optimizer(0)
    with Run(folder, "flax") as run:
        assert run.resume({"optimizer": optimizer}) == 1
    assert [variable[...].tolist() for variable in optimizer.opt_state[0]] == [[2.0] * 3, [3.0] * 3]


def test_its_runs_go_on_and_are_collected(folder, tmp_path, each_version):
    state, deep = values.chains(0), values.deep(0)
    with Run(folder) as run:
        assert run.resume(state) == 6 and exact(state) == exact(values.chains(6))
        assert random.getstate()[1] == (*range(5, 629), 5) and torch.initial_seed() == 7
        state["sparse"]["float32"].view("u4")[::50] += 1
        run.save(7, state)
    with Run(folder, "deep", keep=Keep(last=2)) as run:
        assert run.resume(deep) == 33
        run.save(34, values.deep(34))
    with Run(folder, "compact", precision="compact") as run:
        assert run.resume({"optimizer": None}) == 2
        run.save(3, {"optimizer": values.adam(3)})
    store, size = Store(folder), size_of(folder)
    store.rm(1, 2, 3, 4, 5)
    assert steps_in(folder, "deep") == [1, *range(5, 35)]  # They are more than `last` would have left.
    store.gc(Keep(last=2), run="deep")
    assert size_of(folder) < size and steps_in(folder, "deep") == [33, 34] and store.info().parent == "main:6"
    for run in "main", "deep", "compact", "scored":
        store.push(tmp_path / "copy", *steps_in(folder, run), run=run)
    for each in store, Store(tmp_path / "copy"):
        assert each.verify().damaged == ()
        assert exact([each.load(7), each.load(6)]) == exact([state, values.chains(6)])
        assert exact([each.load(step, run="deep") for step in (33, 34)]) == exact([deep, values.deep(34)])
        assert exact(each.load(run="compact")) == exact({"optimizer": values.adam(3)})
        assert {info.step: info.metrics for info in each.ls(run="scored")} == SCORED


def resume_on_a_node(rank, nodes, remote):
    values.pass_for_deepspeed()
    state = values.on_a_node(rank, 0)
    with Run(nodes[rank], remotes=remote, keep=Keep(last=2)) as run:
        assert run.resume(state) == 2
        assert exact(state) == exact(values.on_a_node(rank, 2))
        run.save(3, values.on_a_node(rank, 3))


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.slow)], ids=["in place", "swapped"])
def test_its_step_in_parts_is_pushed_and_resumed(nodes, tmp_path, order):
    assert [Store(node).verify().damaged for node in nodes] == [(), ()]
    with pytest.raises(CasckptError, match="spread over several nodes"):
        Store(nodes[0]).load()
    launch(2, resume_on_a_node, nodes[::order], tmp_path / "remote")
    remote = Store(tmp_path / "remote")
    assert steps_in(tmp_path / "remote") == [2, 3] and remote.verify().damaged == ()
    for node in nodes:
        assert {(run, info.step) for run in Store(node).runs() for info in Store(node).ls(run=run)} <= {
            ("main", 2),
            ("main.parts", 2),
            ("main", 3),
        }
        assert steps_in(node, "main")[-1] == 3
    for step in 2, 3:
        assert exact(remote.load(step, only="weight")["weight"].data) == exact(values.sharded(step))
    remote.restore(2, tmp_path / "out")
    for rank in 0, 1:
        assert (tmp_path / "out" / f"own-{rank}.dat").read_bytes() == values.own_file(rank, 2)


def test_the_documented_format_is_enough_to_read_it():
    reader = SecondReader(ORIGINAL / "store")

    def assert_holds(run, state_at):
        for record, body in reader.manifests(run):
            assert exact(reader.tree(body), bare=True) == exact(state_at(record["step"]), bare=True)

    assert_holds("main", values.chains)
    assert_holds("deep", values.deep)
    assert_holds("flawed", lambda step: values.flawed(2 if step == 4 else step))
    assert_holds("compact", lambda step: {"optimizer": values.adam(step)})
    assert_holds("compact-copy", lambda step: {"optimizer": values.adam(step)})
    assert_holds("packed", lambda step: values.packed())
    objects = values.objects(2) | {"settings": {"rate": 1.0, "curve": None}}
    objects["holder"].held["cursor"] = (2,)
    assert_holds("objects", lambda step: objects)

    assert (reader.best("flawed"), reader.best("scored")) == (2, 1)
    assert {record["step"]: record["metrics"] for record, _ in reader.manifests("scored")} == SCORED
    records = {record["id"]: record for run in RUNS if run != "scored" for record, _ in reader.manifests(run)}
    for name, record in reader.summary()[0].items():
        assert (ORIGINAL / "store" / name).is_file()
        assert not record or record["run"] == "scored" or record == records[record["id"]]

    (file,) = reader.files(reader.manifests("compact-file")[0].body).values()
    assert values.adam(4)["state"][0]["exp_avg_sq"].numpy().tobytes() in file
    assert zipfile.ZipFile(io.BytesIO(file)).testzip()  # Its checksums are still those of the exact moments.


def test_the_documented_format_is_enough_to_read_its_parts():
    nodes = [SecondReader(ORIGINAL / name) for name in ("node0", "node1")]
    reader = SecondReader(*(node.folder for node in nodes))

    def chunks_of(body):
        stored = [piece[2] for row in body["tensors"] for piece in row[4]] + [file[2][2] for file in body["files"]]
        return set(stored)

    for step, (record, body) in zip((1, 2), reader.manifests("main"), strict=True):
        tree, named = reader.tree(body), set()
        moments = tree["optimizer"]["state"][0]
        assert exact(tree["weight"]) == exact(values.sharded(step).numpy())
        assert exact(moments["exp_avg_sq"]) == exact(values.moment("sharded moment", [8, 150], step).numpy())
        shards = [{"local": values.Scaled(values.codes(f"rank {rank}", step), 0.25)} for rank in (0, 1)]
        assert exact(tree["subclass"], bare=True) == exact(shards, bare=True)
        assert reader.files(body) == {f"own-{rank}.dat": values.own_file(rank, step) for rank in (0, 1)}
        for node in nodes:
            part = node.manifests("main.parts")[step - 1]
            assert (part.record["sequence"], part.record["author"]) == (record["sequence"], record["author"])
            assert {array.ndim for array in node.tree(part.body)} == {1} and chunks_of(part.body) < chunks_of(body)
            named |= chunks_of(part.body)
        assert named == chunks_of(body)
