"""Checkpoints as files: in, and out again byte for byte."""

import dataclasses
import io
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import casckpt
from casckpt._files import scan, scanning
from casckpt._files.formats import parse
from tests.helpers.commands import contents_of, failure, invoke, report

pytestmark = pytest.mark.usefixtures("without_syncing")

SAMPLES = sorted((Path(__file__).parents[1] / "data" / "files").iterdir())
TOKEN = "hf_" + "a1" * 17


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    return tmp_path / "checkpoint"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def round_trip(source, store, step=1, code=0):
    """The tensors that were found, once the files have come back identical."""
    out = store.parent / f"out-{step}"
    invoke("save", store, source, "--step", step, code=code)
    invoke("restore", store, step, out)
    assert contents_of(out) == contents_of(source)
    return {tensor["path"]: tensor for tensor in report("show", store, step)["tensors"]}


def train(folder, wrap=lambda model: model):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=1))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (4, 8))]
    arguments = TrainingArguments(folder, max_steps=1, save_steps=1, report_to=[], use_cpu=True, disable_tqdm=True)
    Trainer(wrap(model), arguments, train_dataset=rows).train()
    return folder / "checkpoint-1"


def test_trainer_folder(folder, store):
    found = round_trip(train(folder), store)
    assert found["model.safetensors/transformer.wte.weight"]["shape"] == [64, 16]
    assert found["optimizer.pt/state.0.exp_avg"]["dtype"] == "float32"
    loaded = casckpt.Store(store).load()
    assert loaded.keys() == {"model", "optimizer", "scheduler", "rng_state"}
    assert loaded["scheduler"]["last_epoch"] == loaded["optimizer"]["state"][0]["step"] == 1


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::UserWarning:torch")
def test_peft_trainer_folder(folder, store):
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    found = round_trip(train(folder, lambda model: get_peft_model(model, adapters)), store)
    assert any(path.startswith("adapter_model.safetensors/") and "lora_A" in path for path in found)
    exported = report("export", store, 1, store.parent / "adapter", "--only", "model")
    assert exported["files"] == ["adapter_model.safetensors", "adapter_config.json"]


def test_orbax_folder(folder, store):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "1", {"w": np.arange(1000, dtype=np.float32)})
    round_trip(folder, store)
    with ocp.StandardCheckpointer() as checkpointer:
        assert checkpointer.restore(store.parent / "out-1" / "1")["w"][999] == 999


def test_a_snapshot_in_the_hub_cache_is_read_through_its_links(folder, store, tmp_path):
    (tmp_path / "blobs").mkdir()
    save_file({"w": torch.ones(50)}, tmp_path / "blobs/53aa51")
    (folder / "model.safetensors").symlink_to("../blobs/53aa51")
    assert list(round_trip(folder, store)) == ["model.safetensors/w"]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_torch_save(folder, store, zipped, protocol):
    weight, flat = torch.randn(40, 50), torch.randn(100, dtype=torch.bfloat16)
    state = {
        "tied": [weight, weight],
        "transposed": torch.randn(30, 20).t(),
        "halves": (flat[:40], flat[40:]),
        "slice": torch.arange(1000)[5:8],
        "module": torch.nn.Sequential(torch.nn.Linear(3, 2)),
        7: {"empty": torch.zeros(0, 4), "scalar": torch.tensor(True), "numpy": np.arange(3)},
    }
    torch.save(state, folder / "s.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    found = {path: (row["dtype"], row["shape"]) for path, row in round_trip(folder, store).items()}
    assert found == {
        "s.pt/tied.0": ("float32", [40, 50]),
        "s.pt/tied.1": ("float32", [40, 50]),
        "s.pt/transposed": ("float32", [20, 30]),
        "s.pt/halves.0": ("bfloat16", [40]),
        "s.pt/halves.1": ("bfloat16", [60]),
        "s.pt/slice": ("int64", [3]),
        "s.pt/module.0.weight": ("float32", [2, 3]),
        "s.pt/module.0.bias": ("float32", [2]),
        "s.pt/7.empty": ("float32", [0, 4]),
        "s.pt/7.scalar": ("bool", []),
    }


def test_numpy_files(folder, store):
    values = np.random.default_rng(0).random((30, 20))
    np.save(folder / "c.npy", values)
    np.save(folder / "fortran.npy", values.T)
    np.save(folder / "big-endian.npy", values.astype(">f4"))
    np.savez(folder / "some.npz", numbers=values.astype(np.float16), words=np.array(["a"]))
    np.savez_compressed(folder / "deflated.npz", numbers=values)
    found = {path: row["shape"] for path, row in round_trip(folder, store).items()}
    assert found == {"c.npy": [30, 20], "fortran.npy": [20, 30], "some.npz/numbers": [30, 20]}


def test_every_format_shares_chunks_with_a_live_tensor(folder, store):
    weight = torch.randn(700_000)
    with casckpt.Run(store) as run:
        run.save(0, {"w": weight})
    save_file({"w": weight}, folder / "w.safetensors")
    torch.save(weight, folder / "w.pt")
    torch.save(weight, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    np.save(folder / "w.npy", weight.numpy())
    np.savez(folder / "w.npz", weight.numpy())
    assert report("save", store, folder, "--step", 1)["added_size"] < 5000


def test_files_cost_what_the_api_costs_even_with_the_step_in_their_names(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with casckpt.Run(tmp_path / "api") as run:
        for step in (9, 10, 11):
            model(torch.randn(4, 600)).square().sum().backward()
            optimizer.step()
            run.save(step, {"model": model, "optimizer": optimizer})
            (folder := tmp_path / f"step-{step}").mkdir()
            save_file(model.state_dict(), folder / f"model-{step}.safetensors")
            torch.save(optimizer.state_dict(), folder / "optimizer.pt")
            invoke("save", tmp_path / "files", folder, "--step", step)
    api, files = ([row["added_size"] for row in report("ls", tmp_path / s)["steps"]] for s in ("api", "files"))
    assert files == pytest.approx(api, rel=0.02)
    assert files[1] < 0.95 * files[0]


def test_a_pickle_is_never_run(folder, store):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(store.parent / "ran"),)

    torch.save({"w": torch.ones(50), "payload": Payload()}, folder / "s.pt")
    assert list(round_trip(folder, store)) == ["s.pt/w"]
    assert not (store.parent / "ran").exists()


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_damaged_files_come_back_as_they_are(folder, store, sample):
    data, generator = sample.read_bytes(), random.Random(0)
    for number in range(60):
        changed = bytearray(data[: generator.randrange(len(data))] if number % 6 == 0 else data)
        for _ in range(number % 3 if changed else 0):
            changed[generator.randrange(len(changed))] = generator.choice([0, 1, 48, 57, 255])
        (folder / str(number)).write_bytes(changed)
    assert round_trip(folder, store, code=5)


def safetensors_file(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(16)


def torch_file(pickled):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    return buffer.getvalue()


def doubling(depth):
    value = []
    for _ in range(depth):
        value = [value, value]
    return value


def entry(shape, start, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(safetensors_file({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}), id="overlap"),
        pytest.param(safetensors_file({"a": entry([2], -8, 0)}), id="inside the header"),
        pytest.param(safetensors_file({"a": entry([0, 2**62], 0, 0)}), id="empty and huge"),
        pytest.param(safetensors_file({"\ud800": entry([4], 0, 16)}), id="half a character"),
        pytest.param(safetensors_file(b'{"a":' + b"[" * 100_000), id="deep header"),
        pytest.param(torch_file(pickle.dumps(doubling(60))), id="exponential pickle"),
        pytest.param(torch_file(b")" + b"\x85" * 10_000 + b"."), id="deep pickle"),
    ],
)
def test_malformed_files_are_plain_bytes(data):
    assert parse(io.BytesIO(data), len(data)) is None


def test_an_archive_that_claims_several_disks_is_plain_bytes(folder, store):
    torch.save({"w": torch.ones(3)}, folder / "s.pt")
    data = bytearray((folder / "s.pt").read_bytes())
    data[data.rindex(b"PK\x06\x07") + 16] = 2  # The number of disks, in the zip64 locator.
    (folder / "s.pt").write_bytes(data)
    assert not round_trip(folder, store)


def test_links_empty_things_modes_and_odd_names(folder, store, tmp_path):
    (folder / "empty" / "deeper").mkdir(parents=True)
    (folder / "nothing").touch()
    (folder / "run é [bold]\n.sh").write_text("#!/bin/sh\n")
    (folder / "run é [bold]\n.sh").chmod(0o755)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "data").write_bytes(os.urandom(5 << 20))
    (folder / "linked").symlink_to("../elsewhere")
    round_trip(folder, store)


def test_a_lone_file_keeps_its_name(folder, store, tmp_path):
    (folder / "a.txt").write_text("a")
    invoke("save", store, folder / "a.txt", "--step", 1)
    invoke("restore", store, "latest", tmp_path / "new" / "out")
    assert contents_of(tmp_path / "new" / "out") == contents_of(folder)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.symlink_to("."), "loop"),
        (lambda path: path.symlink_to(path.name), "leads nowhere"),
        (lambda path: path.symlink_to("missing"), "leads nowhere"),
        (os.mkfifo, "pipe"),
        (lambda path: Path(os.fsdecode(bytes(path) + b"\xff")).touch(), "not UTF-8"),
        (lambda path: torch.save({"hub_token": TOKEN}, path), "access token"),
        (lambda path: path.write_bytes(bytes((2 << 20) - 9) + TOKEN.encode()), "access token"),
    ],
)
def test_what_cannot_be_saved_is_named_and_can_be_excluded(folder, store, make, message):
    (folder / "fine").write_text("fine")
    make(folder / "odd")
    said = failure("save", store, folder, "--step", 1, code=2)
    assert message in said and "odd" in said and TOKEN not in said
    invoke("save", store, folder, "--step", 1, "--exclude", "odd*")
    assert [file["path"] for file in report("show", store, 1)["files"]] == ["fine"]


def test_a_store_inside_the_folder_is_left_out(folder):
    (folder / "a").write_text("a")
    for step in (1, 2):
        invoke("save", folder / "store", folder, "--step", step)
    assert [file["path"] for file in report("show", folder / "store", 2)["files"]] == ["a"]
    assert "the store itself" in failure("save", folder / "store", folder / "store", "--step", 3, code=2)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "a").write_bytes(b"b" * 1000),
        lambda folder: (folder / "a").unlink(),
        lambda folder: (folder / "new").touch(),
    ],
    ids=["rewritten", "removed", "added"],
)
def test_a_change_during_the_save_commits_nothing(folder, store, monkeypatch, change):
    (folder / "a").write_bytes(b"first")
    invoke("save", store, folder, "--step", 1)
    (folder / "a").write_bytes(b"a" * 1000)
    os.utime(folder / "a", (0, 0))
    check = scanning.Scan.check_unchanged

    def change_then_check(self):
        change(folder)
        check(self)

    monkeypatch.setattr(scanning.Scan, "check_unchanged", change_then_check)
    assert "changed while" in failure("save", store, folder, "--step", 2, code=1)
    assert [row["step"] for row in report("ls", store)["steps"]] == [1]


def test_detached_files_may_change(folder):
    (folder / "a").write_bytes(b"a" * 100)
    scanned = scan({"kept": folder})
    assert not scanned.detach(99)
    assert scanned.detach(100)
    (folder / "a").write_bytes(b"b")
    scanned.check_unchanged()
    assert [(file.path, file.rest[0].read(0, 100)) for file in scanned.files] == [("kept/a", b"a" * 100)]


@pytest.mark.parametrize("names", [["../a"], ["/a"], [""], [3], ["a", "a/"], ["a", "a/b"]])
def test_names_that_could_not_be_restored_are_refused_when_saved(folder, names):
    (folder / "a").touch()
    with pytest.raises(casckpt.CasckptError):
        scan(dict.fromkeys(names, folder / "a"))


@pytest.mark.parametrize(
    "names", [["../escaped"], ["a/../../escaped"], ["{tmp}/escaped"], ["a\0"], ["a", "a"], ["a", "a/b"]]
)
def test_a_manifest_with_unsafe_paths_is_refused(folder, store, tmp_path, monkeypatch, names):
    for number in range(len(names)):
        (folder / str(number)).write_text("data")
    describe, paths = scanning._describe, (name.format(tmp=tmp_path) for name in names)
    monkeypatch.setattr(scanning, "_describe", lambda *args: dataclasses.replace(describe(*args), path=next(paths)))
    invoke("save", store, folder, "--step", 1)
    failure("restore", store, 1, tmp_path / "out", code=5)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "store"]


@pytest.fixture
def saved(folder, store):
    (folder / "sub").mkdir()
    (folder / "a").write_bytes(b"a")
    (folder / "sub" / "b").write_bytes(os.urandom(100_000))
    invoke("save", store, folder, "--step", 1)
    (store.parent / "out").mkdir()
    return store.parent / "out"


@pytest.mark.parametrize(("link", "target"), [("sub", "../outside"), ("a", "../outside/a")])
def test_a_link_that_leads_out_is_refused(saved, store, tmp_path, link, target):
    (tmp_path / "outside").mkdir()
    (saved / link).symlink_to(target)
    assert "leads out" in failure("restore", store, 1, saved, "--overwrite", code=2)
    assert os.listdir(tmp_path / "outside") == [] and os.listdir(saved) == [link]


def test_restore_overwrites_only_when_asked_and_spares_other_files(saved, store, folder):
    (saved / "a").write_bytes(b"mine")
    (saved / "notes").write_bytes(b"notes")
    before = contents_of(saved)
    assert "--overwrite" in failure("restore", store, 1, saved, code=2)
    assert contents_of(saved) == before
    invoke("restore", store, 1, saved, "--overwrite")
    assert contents_of(saved) == before | contents_of(folder)


def test_a_failed_restore_leaves_nothing(saved, store, tmp_path):
    (pack,) = store.glob("packs/*/*")
    pack.write_bytes(bytes(1000) + pack.read_bytes()[1000:])
    for out in (saved, tmp_path / "new"):
        failure("restore", store, 1, out, code=5)
    assert os.listdir(saved) == [] and sorted(os.listdir(tmp_path)) == ["checkpoint", "out", "store"]
