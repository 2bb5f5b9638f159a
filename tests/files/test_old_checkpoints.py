"""Checkpoints that other programs wrote: what is read from them, and going on from them with `Run`."""

import argparse
import collections
import io
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from casckpt import CasckptWarning, Keep, Run, Store
from casckpt._files.formats import FolderParser
from tests.helpers.commands import contents_of, failure, invoke, report
from tests.helpers.models import adapted, advance, assert_same, gpt2, logits, training
from tests.helpers.runs import steps_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch, without_syncing):
    monkeypatch.chdir(tmp_path)


def take_in(path, step=1):
    invoke("save", "ckpt", path, "--step", step)
    return Store("ckpt")


def resume(state, **options):
    with Run("ckpt") as run:
        return run.resume(state, **options)


def state_dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def save_as_dict(state):
    torch.save(state_dicts(state), "old")


def save_compiled_in_the_legacy_format(state):
    weights = {f"_orig_mod.{key}": value for key, value in state["model"].state_dict().items()}
    torch.save(state_dicts(state) | {"model": weights}, "old", _use_new_zipfile_serialization=False)


def save_as_trainer_does(state):
    os.mkdir("old")
    save_file(state["model"].state_dict(), "old/model.safetensors")
    torch.save(state["optimizer"].state_dict(), "old/optimizer.pt")
    torch.save(state["scheduler"].state_dict(), "old/scheduler.pt")


@pytest.mark.parametrize("save", [save_as_dict, save_compiled_in_the_legacy_format, save_as_trainer_does])
def test_training_goes_on_exactly_and_the_next_save_is_a_difference(save):
    unbroken = advance(training(0, width=300), range(2))
    with Run("reference") as run:
        run.save(2, unbroken)
        save(unbroken)
        run.save(4, advance(unbroken, range(2, 4)))
    take_in("old", 2)
    state = training(1, width=300)
    with Run("ckpt") as run:
        assert run.resume(state) == 2
        run.save(4, advance(state, range(2, 4)))
    assert_same(state["model"].state_dict(), unbroken["model"].state_dict())
    assert state["scheduler"].state_dict() == unbroken["scheduler"].state_dict()
    first, second = (info.added_size for info in Store("reference").ls())
    assert Store("ckpt").info().added_size < 1.03 * second < 0.95 * first


@pytest.mark.parametrize("protocol", [2, 5])
def test_load_gives_what_torch_load_would(protocol):
    weight = torch.randn(30, 40)
    tensors = {"w": weight, "tied": weight, "turned": weight.t(), "part": weight[3:5, 7], "half": weight.bfloat16()}
    arrays = {"array": np.arange(200.0).reshape(10, 20), "scalar": np.float32(1.5), "random": np.uint32([1, 2])}
    plain = {
        "numbers": [1, 2**70, -0.5, 1j, None, True],
        "text": ("é", b"\x00\xff", b""),
        "sets": [{1, 2}, frozenset("a")],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)],
        "collections": [collections.Counter("aab"), collections.deque([1], 3), collections.defaultdict(list, a=[1])],
        7: collections.OrderedDict(b=1, a=2),
    }
    torch.save({"tensors": tensors, "arrays": arrays, "plain": plain}, "last.pt", pickle_protocol=protocol)
    loaded = take_in("last.pt").load()
    assert_same(loaded["tensors"], tensors)
    assert loaded["tensors"]["w"] is loaded["tensors"]["tied"]
    assert repr(loaded["arrays"]) == repr(arrays)
    assert repr(loaded["plain"]) == repr(plain)
    assert list(Store("ckpt").load(only="tensors.part")["tensors"]) == ["part"]


def test_objects_come_as_plain_values_and_nothing_is_run():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    model = training(0)["model"]
    torch.save({"args": argparse.Namespace(lr=0.1, out=Path("/a/b")), "model": model, "x": Payload()}, "last.pt")
    with pytest.warns(CasckptWarning, match="argparse.Namespace"):
        loaded = take_in("last.pt").load()
    assert loaded["args"] == {"lr": 0.1, "out": "/a/b"}
    assert_same(loaded["model"], dict(model.state_dict()))
    assert not os.path.exists("ran")


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_file_of_weights_alone_loads_flat_and_resumes_as_the_model(save):
    weights = dict(training(0)["model"].state_dict())
    save(weights, "weights")
    assert_same(take_in("weights").load(), weights)
    model = training(1)["model"]
    assert resume({"net": model}) == 1
    assert_same(dict(model.state_dict()), weights)


@pytest.mark.parametrize("shard_size", ["1GB", 4000])
def test_a_save_pretrained_folder_resumes_though_it_lacks_the_tied_weight(shard_size):
    gpt2(0).save_pretrained("old", max_shard_size=shard_size)
    assert "lm_head.weight" not in take_in("old").load()["model"]
    model = gpt2(1)
    assert resume({"model": model}) == 1
    assert_same(model.state_dict(), gpt2(0).state_dict())


@pytest.mark.parametrize("kind", ["lora", "dora", "ia3", "prompt"])
def test_a_peft_folder_resumes_onto_its_base_model(kind):
    adapted(kind).save_pretrained("old")
    take_in("old")
    model = adapted(kind, seed=2)
    assert resume({"model": model}) == 1
    assert_same(logits(model), logits(adapted(kind)))


def test_files_that_do_not_fit_change_nothing():
    save_as_dict(advance(training(0), range(1)))
    take_in("old")
    state = training(1, width=9)
    with pytest.raises(ValueError, match="shape"):
        resume(state)
    assert_same(state["model"].state_dict(), training(1, width=9)["model"].state_dict())


def test_a_dcp_folder_exports_every_tensor():
    tensors = {"a": torch.randn(3, 4), "b": torch.arange(50), "c": torch.randn(2000).bfloat16()}
    dcp.save(tensors, checkpoint_id="old", no_dist=True)
    take_in("old")
    invoke("export", "ckpt", 1, "out")
    assert_same(load_file("out/model.safetensors"), tensors)
    invoke("restore", "ckpt", 1, "back")
    assert contents_of("back") == contents_of("old")


def test_a_dcp_folder_resumes():
    unbroken = advance(training(0), range(2))
    dcp.save(state_dicts(unbroken) | {"scheduler": {"last_epoch": 2}}, checkpoint_id="old", no_dist=True)
    assert take_in("old").load()["scheduler"] == {"last_epoch": 2}
    state = training(1)
    resume(state, only=["model", "optimizer"])
    assert_same(*(advance(each, [2])["model"].state_dict() for each in (state, unbroken)))


def test_the_shards_of_a_dcp_folder_are_joined():
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

    whole = torch.randn(6, 40)

    class InColumns(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            def item(first):
                chunk = ChunkStorageMetadata(torch.Size([0, first]), torch.Size([6, 10]))
                data = TensorWriteData(chunk, TensorProperties(whole.dtype), whole.shape)
                return WriteItem(MetadataIndex("model.w", chunk.offsets), WriteItemType.SHARD, tensor_data=data)

            return SavePlan([item(first) for first in range(0, 40, 10)], planner_data=self.mappings)

        def resolve_data(self, item):
            return whole[:, item.index.offset[1] :][:, :10].clone()

    writer = dcp.FileSystemWriter("old", single_file_per_rank=False)
    dcp.save({"model": {"w": whole}}, storage_writer=writer, planner=InColumns(), no_dist=True)
    assert_same(take_in("old").load(), {"model": {"w": whole}})
    invoke("export", "ckpt", 1, "out", "--only", "model")
    assert_same(load_file("out/model.safetensors"), {"w": whole})
    os.remove("old/__0_2.distcp")
    assert "'__0_2.distcp' is missing" in failure("save", "ckpt", "old", "--step", 2, code=5)


def python2_file(rebuild, arguments):
    """`OrderedDict([("fc.weight", 2 x 3), ("fc.bias", 2)])`, as Python 2 and torch 0.3 or 0.4 wrote it."""

    def text(value):
        return b"U" + bytes([len(value)]) + value.encode()

    def numbers(*values):
        return b"(" + b"".join(b"K" + bytes([value]) for value in values) + b"t"

    def item(name, count, shape, strides):
        storage = b"(" + text("storage") + b"ctorch\nFloatStorage\n" + text(name) + text("cpu") + bytes([75, count])
        call = b"ctorch._utils\n" + rebuild + b"\n(" + storage + b"NtQK\0" + numbers(*shape) + numbers(*strides)
        return b"](" + text(name) + call + arguments + b"tRe"

    value = (
        b"\x80\x02ccollections\nOrderedDict\n](" + item("fc.weight", 6, (2, 3), (3, 1)) + item("fc.bias", 2, (2,), (1,))
    )
    head = [pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {})]
    data = struct.pack("<q6fq2f", 6, *range(6), 2, 8, 9)
    return b"".join([*head, value, b"e\x85R.", pickle.dumps(["fc.weight", "fc.bias"], 2), data])


@pytest.mark.parametrize("form", [(b"_rebuild_tensor", b""), (b"_rebuild_tensor_v2", b"\x89N")], ids=["0.3", "0.4"])
def test_a_python_2_file_has_the_right_names_and_shapes(form):
    Path("old.pth").write_bytes(python2_file(*form))
    expected = torch.load("old.pth", weights_only=False)
    assert_same(take_in("old.pth").load(), expected)
    invoke("export", "ckpt", 1, "out")
    assert_same(load_file("out/model.safetensors"), dict(expected))


@pytest.mark.parametrize(
    "odd",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        torch.ones(3).untyped_storage,
    ],
    ids=["sparse", "conjugated", "storage"],
)
def test_a_file_with_a_tensor_that_is_not_understood_gives_none(odd):
    torch.save({"w": torch.ones(3), "odd": odd()}, "last.pt")
    take_in("last.pt")
    assert "restore" in failure("export", "ckpt", 1, "out", code=3)
    with pytest.raises(Exception, match="restore its files"):
        Store("ckpt").load()


WRITERS = {
    "ckpt.pt": torch.save,
    "legacy.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.safetensors": save_file,
    "w.npy": lambda state, path: np.save(path, state["w"].numpy()),
    "w.npz": lambda state, path: np.savez(path, **state),
    "state.pkl": lambda state, path: Path(path).write_bytes(pickle.dumps({"step": 3, "loss": [0.5] * 9})),
    "trainer_state.json": lambda state, path: Path(path).write_text(str({"1": state["w"].tolist()}).replace("'", '"')),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short_anywhere_is_noticed(name):
    def suspicion(data):
        parser = FolderParser({name: len(data)}, lambda _: io.BytesIO(data))
        parser.parse(name)
        return parser.suspicion()

    WRITERS[name]({"w": torch.arange(40.0)}, name)
    whole = Path(name).read_bytes()
    assert not suspicion(whole)
    for size in range(len(whole)):
        assert "cut short" in suspicion(whole[:size])


@pytest.mark.parametrize("name", ["ckpt.pt", "model.safetensors"])
def test_a_step_that_is_cut_short_displaces_no_whole_one(name):
    for step in (1, 2, 3):
        WRITERS[name]({"w": torch.full([500], step)}, name)
        if step == 3:
            os.truncate(name, 2000)
        code = 5 if step == 3 else 0
        said = invoke("save", "ckpt", name, "--step", step, "--metric", f"loss={-step}", code=code).stderr
        assert ("cut short" in said) == (step == 3)
    invoke("gc", "ckpt", "--keep-last", 2)
    assert steps_in("ckpt") == [1, 2, 3]
    invoke("gc", "ckpt", "--keep-last", 1)
    assert steps_in("ckpt") == [2, 3]
    state = {"w": torch.full([500], 0)}
    with pytest.warns(CasckptWarning, match="OLDER STEP 2"):
        assert resume(state) == state["w"][0] == 2
    WRITERS[name]({"w": torch.full([500], 3)}, name)
    assert take_in(name, 3).load()["w"][0] == 3


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (Keep(last=3), [9, 10, 11, 12]),
        (Keep(best="loss"), [9, 12]),
        (Keep(every=10), [9, 11, 12]),
        (Keep(max_size=1), [9, 12]),
    ],
)
def test_no_rule_counts_a_step_that_is_cut_short(keep, kept):
    for step, loss in {9: 1, 10: 0, 11: 2, 12: 2}.items():
        torch.save({"step": step}, "ckpt.pt")
        if step == 10:
            os.truncate("ckpt.pt", 100)
        code = 5 if step == 10 else 0
        invoke("save", "ckpt", "ckpt.pt", "--step", step, "--metric", f"loss={loss}", "--best", "loss", code=code)
    Store("ckpt").gc(keep)
    assert steps_in("ckpt") == kept


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint-500/", 500),
        ("iter_0000500/", 500),
        ("global_step500/", 500),
        ("500/", 500),
        ("epoch=3-step=500.ckpt", 500),
        ("epoch=3-val_loss=0.25.ckpt", 3),
        ("gpt2_500.pth.tar", 500),
        ("checkpoint_6_182000.pt", 182000),
        ("agent_500_steps.zip", 500),
        ("resnet50.pt", None),
        ("loss=0.25.pt", None),
        ("model-00001-of-00002.pt", None),
    ],
)
def test_the_step_is_taken_from_the_name(name, step):
    Path(name if name.endswith("/") else ".").mkdir(exist_ok=True)
    torch.save({"w": torch.ones(1)}, f"{name}state.pt" if name.endswith("/") else name)
    if step is None:
        assert "--step" in failure("save", "ckpt", name, code=2)
    else:
        assert report("save", "ckpt", name)["step"] == step


def test_the_step_is_taken_from_inside_the_file():
    torch.save({"epoch": 3, "global_step": 500}, "epoch=3.ckpt")
    assert Store("ckpt").save("epoch=3.ckpt").step == 500


def test_the_recipe_for_orbax(capsys):
    import runpy

    import jax.numpy as jnp
    import optax
    import orbax.checkpoint as ocp

    params = {"w": jnp.arange(6.0).reshape(2, 3)}
    with ocp.CheckpointManager(os.path.abspath("orbax")) as manager:
        manager.save(700, args=ocp.args.StandardSave({"params": params, "optimizer": optax.adam(1e-3).init(params)}))
    runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "from_orbax.py"))
    assert steps_in("ckpt") == [700]
    assert Store("ckpt").load()["params"]["w"].tolist() == params["w"].tolist()
    os.rename("orbax", "gone")
    runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "from_orbax.py"))
    assert capsys.readouterr().out.count("step 700") == 2


def test_what_an_export_or_a_restore_leaves_out_is_named():
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(os.path.abspath("old/params"), {"w": np.arange(1000.0)})
    np.save("old/seed.npy", np.arange(2))
    take_in("old")
    assert "'params/'" in failure("export", "ckpt", 1, "out", code=2)
    with Run("ckpt") as run:
        run.save(2, {"w": np.ones(3)}, files={"seed.npy": "old/seed.npy"})
    assert "in no file" in invoke("restore", "ckpt", 2, "files").stderr
