"""Stored tensors as plain safetensors."""

import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import casckpt
from tests.helpers.commands import contents_of, failure, invoke, report
from tests.helpers.models import adapted, advance, gpt2, llama, logits, training

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def save(store, state, files=None, **options):
    with casckpt.Run(store, **options) as run:
        run.save(1, state, files=files)


def exported(store, out, *options):
    invoke("export", store, "latest", out, *options)
    return load_file(out / "model.safetensors")


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0, equal_nan=True)


def assert_loads_as(model, folder):
    loaded, problems = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    assert_same(dict(loaded.state_dict()), model.state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("shard_size", ["5 GB", "4kB"])
def test_from_pretrained_loads_a_live_model(store, out, tmp_path, shard_size):
    model = llama()
    model.config.save_pretrained(tmp_path / "attached")
    for name in ("tokenizer.json", "trainer_state.json"):
        (tmp_path / "attached" / name).write_text("{}")
    save(store, {"model": model, "average": torch.ones(3)}, {"hf": tmp_path / "attached"})
    files = report("export", store, 1, out, "--only", "model", "--max-shard-size", shard_size)["files"]
    assert sorted(files) == sorted(os.listdir(out))
    assert "tokenizer.json" in files and "trainer_state.json" not in files
    assert ("model.safetensors.index.json" in files) == (shard_size == "4kB")
    assert_loads_as(model, out)


@pytest.mark.parametrize("form", ["sharded", "pytorch_model.bin", "nested"])
def test_from_pretrained_loads_saved_files(store, out, tmp_path, form):
    model, folder = llama(), tmp_path / "checkpoint"
    model.config.save_pretrained(folder)
    torch.save({"state": {0: torch.ones(3)}}, folder / "optimizer.pt")
    if form == "sharded":
        model.save_pretrained(folder, max_shard_size=4000)
    elif form == "nested":
        torch.save({"model": model.state_dict(), "average": torch.ones(3)}, folder / "last.ckpt")
    else:
        torch.save(model.state_dict(), folder / form)
    invoke("save", store, folder, "--step", 1)
    assert "--only model" in failure("export", store, 1, tmp_path / "everything", code=2)
    invoke("export", store, 1, tmp_path / "everything", "--only", "*")
    assert any("state.0" in name for name in load_file(tmp_path / "everything/model.safetensors"))
    assert invoke("export", store, 1, out, "--only", "model").stderr == ""
    assert_loads_as(model, out)


@pytest.mark.parametrize(
    ("only", "names"),
    [
        ([], ["model.a.w", "model.b.w", "other.0"]),
        (["model"], ["a.w", "b.w"]),
        (["model/a"], ["w"]),
        (["model.a.w"], ["a.w"]),
        (["model.[a]*"], ["a.w"]),
        (["model.a", "other"], ["model.a.w", "other.0"]),
    ],
)
def test_names(store, out, only, names):
    save(store, {"model": {"a.w": torch.ones(1), "b.w": torch.ones(1)}, "other": [torch.ones(1), "text"]})
    assert sorted(exported(store, out, *(f"--only={pattern}" for pattern in only))) == names


def test_clashing_names_are_all_kept(store, out, tmp_path):
    for name in ("unet", "vae"):
        save_file({"w": torch.ones(1)}, tmp_path / f"{name}.safetensors")
    files = {name: tmp_path / name for name in ("unet.safetensors", "vae.safetensors")}
    save(store, {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}, files)
    assert sorted(exported(store, out)) == ["a.b", "a.b#1", "unet.safetensors/w", "vae.safetensors/w"]


def test_a_pattern_that_is_ambiguous_or_matches_nothing(store, out, tmp_path):
    torch.save({"model": {"w": torch.ones(1)}, "optimizer": [torch.ones(1)]}, tmp_path / "model.pt")
    invoke("save", store, tmp_path / "model.pt", "--step", 1)
    assert "'model.pt/model'" in failure("export", store, 1, out, "--only", "model", code=2)
    assert "'model.pt'" in failure("export", store, 1, out, "--only", "modle", code=3)
    assert list(exported(store, out, "--only", "model.pt/model")) == ["w"]


def test_views_in_files_export_their_values(store, out, tmp_path):
    buffer = torch.randn(1100, 1000).to(torch.bfloat16)
    state = {
        "transposed": buffer.t(),
        "rows": buffer[3:5],
        "column": buffer[:, 7],
        "one": buffer[2, 2],
        "none": buffer[:0],
        "broadcast": torch.arange(3).expand(4, 3),
        "fp8": torch.randn(5, 4).to(torch.float8_e4m3fn),
    }
    (tmp_path / "in").mkdir()
    torch.save(state, tmp_path / "in" / "state.pt")
    np.save(tmp_path / "in" / "fortran.npy", np.arange(24.0).reshape(2, 3, 4).T)
    invoke("save", store, tmp_path / "in", "--step", 1)
    state["fortran"] = torch.arange(24.0, dtype=torch.float64).reshape(2, 3, 4).permute(2, 1, 0)
    assert_same(exported(store, out), state)


def test_rounded_tensors_export_in_their_own_dtype(store, out):
    weight = torch.randn(1_200_000)
    save(store, {"w": weight}, precision={"w": "bf16"})
    assert_same(exported(store, out), {"w": weight.bfloat16().float()})


def test_sharded_tensors_are_joined(out):
    from casckpt._files.export import ExportOptions, ExportSource
    from casckpt._files.export.jobs import plan_export
    from casckpt._format.contents import Blob, Contents, Piece, Tensor

    whole = torch.randn(6, 4)
    boxes = {(0, 0): whole[:2], (2, 0): whole[2:, :1], (2, 1): whole[2:, 1:]}
    pieces = [
        Piece(start, tuple(box.shape), Blob("w", "float32", box.nbytes, stored=box.numpy().tobytes()))
        for start, box in boxes.items()
    ]

    class Inline:
        def stream(self, blobs):
            return (blob.stored for blob in blobs)

    contents = Contents({"w": Tensor("float32", (6, 4), "torch", pieces)})
    sources = [ExportSource("a step", contents, Inline())]
    plan_export(sources, ExportOptions(None, None, "safetensors"), save=None).write_to_folder(out, overwrite=False)
    assert_same(load_file(out / "model.safetensors"), {"w": whole})


def test_a_cast_matches_torch_and_spares_integers(store, out):
    state = {
        "w": torch.randn(1000),
        "big": torch.tensor([6e4, -6e4, 1, torch.inf, torch.nan]).bfloat16(),
        "count": torch.tensor(2**40),
        "flags": torch.tensor([True]),
    }
    save(store, state)
    assert invoke("export", store, 1, out, "--dtype", "FP16").stderr == ""
    expected = {name: value.half() if value.is_floating_point() else value for name, value in state.items()}
    assert_same(load_file(out / "model.safetensors"), expected)


def test_what_safetensors_cannot_hold_is_refused(store, out):
    save(store, {"z": torch.ones(2, dtype=torch.complex128)})
    assert "complex128" in failure("export", store, 1, out, code=2)
    assert "ambiguous" in failure("export", store, 1, out, "--dtype", "fp8", code=2)
    assert not out.exists()


def test_export_never_overwrites_unasked_or_leaves_old_weights_to_be_loaded(store, out):
    save(store, {"a": torch.ones(100), "b": torch.ones(100)})
    exported(store, out, "--only", "a")
    before = contents_of(out)
    assert "--overwrite" in failure("export", store, 1, out, code=2)
    assert "in place of" in failure("export", store, 1, out, "--overwrite", "--max-shard-size", 400, code=2)
    assert contents_of(out) == before
    assert sorted(exported(store, out, "--overwrite")) == ["a", "b"]


def test_a_failed_export_leaves_nothing(store, out, tmp_path):
    save(store, {"w": torch.randn(10_000)})
    for pack in store.glob("packs/*/*"):
        pack.write_bytes(bytes(20_000) + pack.read_bytes()[20_000:])
    failure("export", store, 1, out, code=5)
    assert os.listdir(tmp_path) == ["store"]


def test_a_cast_model_loads_in_its_new_type(store, out, tmp_path):
    (model := gpt2()).save_pretrained(tmp_path / "in")
    invoke("save", store, tmp_path / "in", "--step", 1)
    invoke("export", store, 1, out, "--dtype", "bf16")
    assert type(model).from_pretrained(out, dtype="auto").dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "saved", "only"),
    [
        *((kind, "model", None) for kind in ("lora", "dora", "ia3", "prompt")),
        ("lora", "model", "model.*lora_*"),
        ("lora", "state dict", "model"),
        ("lora", "adapter", None),
        ("lora", "folder", None),
    ],
)
def test_peft_loads_an_exported_adapter(store, out, tmp_path, kind, saved, only):
    from peft import PeftModel, get_peft_model_state_dict

    model = adapted(kind)
    if saved == "folder":
        model.save_pretrained(tmp_path / "in")
        invoke("save", store, tmp_path / "in", "--step", 1)
    elif saved == "model":
        save(store, {"model": model, "average": torch.ones(3)})
    else:
        weights = get_peft_model_state_dict(model) if saved == "adapter" else model.state_dict()
        save(store, {"model": weights}, config={"lora": model.peft_config["default"]})
    files = casckpt.Store(store).export(1, out, only=only, format="peft").files
    assert sorted(files) == ["adapter_config.json", "adapter_model.safetensors"]
    assert torch.equal(logits(PeftModel.from_pretrained(gpt2(), out)), logits(model))


def test_an_adapter_is_never_exported_with_a_guessed_config(store, out):
    save(store, {"model": adapted().state_dict(), "other": torch.ones(1)})
    assert "scale cannot be told" in failure("export", store, 1, out, "--format", "peft", code=2)
    assert "PEFT adapter" in failure("export", store, 1, out, "--format", "peft", "--only", "other", code=3)
    assert not out.exists()


def test_torch_loads_the_whole_state(store, tmp_path):
    state = advance(training(0), range(2))
    save(store, state | {"epoch": 3})
    invoke("export", store, 1, tmp_path / "last.pt", "--format", "torch")
    loaded, fresh = torch.load(tmp_path / "last.pt", weights_only=True), training(1)
    for name, part in fresh.items():
        part.load_state_dict(loaded[name])
    assert loaded["epoch"] == 3
    assert_same(*(dict(advance(each, range(2, 5))["model"].state_dict()) for each in (fresh, state)))
    assert "--overwrite" in failure("export", store, 1, tmp_path / "last.pt", "--format", "torch", code=2)


def test_the_torch_format_casts_and_goes_beside_the_config(store, out, tmp_path):
    (model := gpt2()).save_pretrained(tmp_path / "in")
    invoke("save", store, tmp_path / "in", "--step", 1)
    done = report("export", store, 1, out, "--format", "torch", "--only", "model", "--dtype", "fp16")
    assert done["files"][0] == "pytorch_model.bin"
    assert_same(dict(type(model).from_pretrained(out, dtype="auto").state_dict()), model.half().state_dict())
    save(tmp_path / "wide", {"w": torch.tensor([1.0, 1e9])})
    options = ["--format", "torch", "--dtype", "fp16"]
    assert "past the range" in failure("export", tmp_path / "wide", 1, tmp_path / "w.pt", *options, code=2)
    assert not (tmp_path / "w.pt").exists()
