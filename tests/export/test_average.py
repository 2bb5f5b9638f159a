"""`export(average=...)`: the mean of several steps."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from casckpt import CasckptError, NotFoundError, Run, Store
from tests.helpers.commands import failure, invoke
from tests.helpers.faults import Fault, injected
from tests.helpers.runs import heard, noise

pytestmark = pytest.mark.usefixtures("without_syncing")

# More than a chunk, and with a tail that is short enough to be taken for an inline blob.
LARGE = (1 << 19) + 3


def model_at(step):
    return {
        "large": noise([step, 0], LARGE),
        "matrix": noise([step, 1], 60).reshape(6, 10).astype("f2"),
        "scale": np.array(step, "f4"),
        "frozen": noise(0),
        "empty": np.empty((0, 3), "f4"),
        "batches": np.array(step),
        "positions": np.arange(100),
    }


def saved(store, models, name="main"):
    with Run(store, name) as run:
        for step, model in enumerate(models, 1):
            run.save(step, {"model": model, "optimizer": {"m": noise(step, step + 20)}})
    return Store(store)


def mean(models, dtype=None):
    return {
        name: np.mean([model[name].astype("f8") for model in models], axis=0).astype(dtype or first.dtype)
        if first.dtype.kind != "i"
        else first
        for name, first in models[0].items()
    }


def assert_same(found, expected):
    assert {k: (v.dtype, v.shape) for k, v in found.items()} == {k: (v.dtype, v.shape) for k, v in expected.items()}
    np.testing.assert_equal(found, expected)


def test_floats_are_averaged_and_integers_are_the_first_refs(tmp_path):
    models = [model_at(step) for step in (1, 2, 3)]
    saved(tmp_path / "s", models)
    for number, refs in enumerate([["--average", 2, "--average", 1], ["--average", "2, 1,latest"]]):
        done = invoke("export", tmp_path / "s", 3, tmp_path / str(number), "--only", "model", *refs)
        assert_same(load_file(tmp_path / str(number) / "model.safetensors"), mean(models[::-1]))
        assert not done.stderr


def test_the_sum_is_wider_than_the_steps_and_is_rounded_once(tmp_path):
    values = [256, 1, 1, 1, 1, 1, 1]  # In bfloat16, 256 + 1 is 256.
    store = saved(tmp_path / "s", [{"w": np.full(50, value, ml_dtypes.bfloat16)} for value in values])
    store.export(1, tmp_path / "out", only="model", dtype="fp32", average=range(2, 8))
    assert_same(load_file(tmp_path / "out/model.safetensors"), {"w": np.full(50, 262 / 7, "f4")})


def test_runs_with_other_types_and_plain_files_make_one_soup(tmp_path):
    models = [{"w": noise(1, LARGE)}, {"w": noise(2, LARGE).astype("f2")}, {"w": noise(3, LARGE).astype("f8")}]
    store = saved(tmp_path / "s", models[:1])
    saved(tmp_path / "s", models[1:2], "half")
    save_file(models[2], tmp_path / "model.safetensors")
    store.save(tmp_path / "model.safetensors", 1, run="file")
    store.export(1, tmp_path / "out", only="model", average=["half:latest", "file:1"], max_shard_size=100)
    assert_same(load_file(tmp_path / "out/model.safetensors"), mean(models))


def test_a_mean_past_the_range_of_its_type_is_refused(tmp_path):
    store = saved(tmp_path / "s", [{"w": np.array([value, -np.inf], "f4")} for value in (9e4, 0, 1e5)])
    with pytest.raises(ValueError, match="'w' holds 95000, which is past the range of float16"):
        store.export(1, tmp_path / "out", only="model", dtype="fp16", average=3)
    store.export(1, tmp_path / "out", only="model", dtype="fp16", average=2)
    assert_same(load_file(tmp_path / "out/model.safetensors"), {"w": np.array([4.5e4, -np.inf], "f2")})


@pytest.mark.parametrize("suspect", ["latest~1", 2])
def test_a_suspect_step_is_refused_by_any_name(tmp_path, suspect):
    with heard():
        store = saved(tmp_path / "s", [{"w": np.array([1.0, value])} for value in (2, np.nan, 4)])
    with pytest.raises(CasckptError, match=r"step 2.* is suspect"):
        store.export("latest", tmp_path / "out", only="model", average=[suspect, 1])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("dtype", "scale"), [("i1", "q_scale"), (ml_dtypes.float8_e4m3fn, "q_scale"), (ml_dtypes.bfloat16, "q.absmax")]
)
def test_quantized_weights_are_refused(tmp_path, dtype, scale):
    models = [{"q": np.full(9, 96 // factor, dtype), scale: np.full(1, factor, "f4")} for factor in (1, 2)]
    saved(tmp_path / "s", models)
    said = failure("export", tmp_path / "s", 2, tmp_path / "out", "--only", "model", "--average", 1, code=2)
    assert "'q' is quantized" in said and not (tmp_path / "out").exists()


def test_a_frozen_quantized_base_does_not_stand_in_the_way(tmp_path):
    models = [{"q": np.arange(200, dtype="i2").reshape(10, 20), "head": noise(step)} for step in (1, 2)]
    store = saved(tmp_path / "s", models[:1])
    np.savez(tmp_path / "model.npz", q=np.asfortranarray(models[1]["q"]), head=models[1]["head"])
    store.save(tmp_path / "model.npz", 1, run="file")
    store.export(1, tmp_path / "out", only="model", average="file:1")
    assert_same(load_file(tmp_path / "out/model.safetensors"), mean(models))


@pytest.mark.parametrize(
    ("first", "second", "is_transposed"),
    [("q.lora_A.default.weight", "q.lora_B.default.weight", False), ("q.lora_a", "q.lora_b", True)],
)
def test_lora_factors_are_averaged_only_if_they_are_near_each_other(tmp_path, first, second, is_transposed):
    def adapter(start, step):
        down, up = (noise([start, side], 256) + 0.1 * noise([step, side, 9], 256) for side in (0, 1))
        down, up = down.reshape(4, 64), step * up.reshape(64, 4)
        return {first: down.T.copy(), second: up.T.copy()} if is_transposed else {first: down, second: up}

    models = [adapter(0, 1), adapter(0, 2)]
    store = saved(tmp_path / "s", models)
    saved(tmp_path / "s", [adapter(1, 1)], "other")
    with pytest.raises(ValueError, match=r"different starts.* [67]\d% off the mean update"):
        store.export(1, tmp_path / "out", only="model", average="other:1")
    store.export(1, tmp_path / "out", only="model", average=2)
    assert_same(load_file(tmp_path / "out/model.safetensors"), mean(models))


def test_small_tensors_in_a_bucket_share_their_requests(tmp_path):
    def adapter(step):
        factors = [(noise(seed, 1024) + 0.1 * noise([seed, step], 1024)).reshape(32, 32) for seed in range(100)]
        return {f"q{number // 2}.lora_{'AB'[number % 2]}": factor for number, factor in enumerate(factors)}

    models = [adapter(1), adapter(2)]
    saved(tmp_path / "s", models)
    with injected(fault := Fault(), buckets=[tmp_path / "s"]):
        Store(tmp_path / "s").export(1, tmp_path / "out", only="model", average=2)
    assert_same(load_file(tmp_path / "out/model.safetensors"), mean(models))
    assert 0 < sum(call[0] == "get" and call[1].startswith("packs/") for call in fault.calls) <= 20


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        ({"w": np.ones((3, 2))}, "'w' is float [2, 3] in step 1 of run 'main', but float [3, 2] in step 2"),
        ({"w": np.ones((2, 3), "i4")}, "but int32 [2, 3] in step 2"),
        ({"w": np.ones((2, 3)), "b": np.ones(2)}, "'b' is missing in step 1"),
    ],
)
def test_steps_that_do_not_match_are_refused_and_nothing_is_written(tmp_path, other, problem):
    store = saved(tmp_path / "s", [{"w": np.ones((2, 3))}, other])
    assert problem in failure("export", tmp_path / "s", 1, tmp_path / "out", "--only", "model", "--average", 2, code=2)
    with pytest.raises(NotFoundError, match="no step 7"):
        store.export(1, tmp_path / "out", average=[7])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("in_files", [False, True])
def test_the_torch_format_keeps_ties_and_other_values(tmp_path, in_files):
    import torch

    store, states = Store(tmp_path / "s"), []
    for step in (1, 2):
        tied, flat = torch.from_numpy(noise(step, LARGE)), torch.from_numpy(noise(step, 60))
        model = {"a": tied, "b": tied, "view": flat[12:].view(6, 8).T, "n": torch.tensor(step)}
        states.append({"model": model, "epoch": step})
        if in_files:
            torch.save(states[-1], tmp_path / "ckpt.pt")
            store.save(tmp_path / "ckpt.pt", step)
        else:
            with Run(tmp_path / "s") as run:
                run.save(step, states[-1])
    expected = mean([{name: value.numpy() for name, value in state["model"].items()} for state in states[::-1]], "f2")
    store.export(2, tmp_path / "out.pt", format="torch", dtype="fp16", average=1)
    found = torch.load(tmp_path / "out.pt")
    assert found["epoch"] == 2 and found["model"]["a"].data_ptr() == found["model"]["b"].data_ptr()
    assert_same({name: value.numpy() for name, value in found["model"].items()}, expected)
    store.export(2, tmp_path / "out", only="model", dtype="fp16", average=1)
    assert_same(load_file(tmp_path / "out/model.safetensors"), expected)


def test_an_adapter_is_averaged(tmp_path):
    store, folder = Store(tmp_path / "s"), tmp_path / "checkpoint"
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    adapters = [{"base_model.model.q.lora_A.weight": noise(step, 40).reshape(2, 20)} for step in (1, 2)]
    for step, adapter in enumerate(adapters):
        save_file(adapter, folder / "adapter_model.safetensors")
        store.save(folder, step)
    assert "adapter_config.json" in store.export(1, tmp_path / "out", format="peft", average=0).files
    assert_same(load_file(tmp_path / "out/adapter_model.safetensors"), mean(adapters))


def save_shards(rank, store):
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    from tests.helpers.dtensors import Shard, distribute_tensor

    mesh, seen = init_device_mesh("cpu", (2,)), []
    with Run(store, on_event=seen.append) as run:
        for step in (1, 2):
            whole = torch.from_numpy(noise(step, 63).reshape(7, 9))
            run.save(step, {str(axis): distribute_tensor(whole, mesh, [Shard((axis + step) % 2)]) for axis in (0, 1)})
    assert [event.step for event in seen] == ([] if rank else [1, 2])


@pytest.mark.slow
def test_steps_that_ranks_sharded_in_different_ways(tmp_path):
    from tests.helpers.launching import launch

    launch(2, save_shards, tmp_path / "s")
    Store(tmp_path / "s").export(1, tmp_path / "out", average=2)
    models = [dict.fromkeys("01", noise(step, 63).reshape(7, 9)) for step in (1, 2)]
    assert_same(load_file(tmp_path / "out/model.safetensors"), mean(models))


@pytest.mark.parametrize(
    ("options", "steps", "weights"),
    [
        ([4, "--average", "2..4"], [4, 2, 3], [1, 1, 1]),
        ([5, "--average", "main:latest~1..latest~3", "--weights", "4, 2,1,1"], [5, 4, 3, 2], [4, 2, 1, 1]),
        ([1, "--average", "2,4..5", "--weights", "0.5,1e-1,1,3"], [1, 2, 4, 5], [0.5, 0.1, 1, 3]),
        ([1, "--average", "2..3.5"], [1, 3], [1, 1]),
    ],
)
def test_ranges_and_weights(tmp_path, options, steps, weights):
    saved(tmp_path / "s", [{"w": noise(step, 50)} for step in range(1, 6)]).tag(3, "2..3.5")
    ref, *options = options
    invoke("export", tmp_path / "s", ref, tmp_path / "out", "--only", "model", *options)
    expected = np.average([noise(step, 50).astype("f8") for step in steps], 0, weights).astype("f4")
    np.testing.assert_allclose(load_file(tmp_path / "out/model.safetensors")["w"], expected, rtol=2e-7)


@pytest.mark.parametrize(
    ("options", "said", "code"),
    [
        (["--average", "1..2", "--weights", "1,2,3"], "3 weights for the steps main:2, main:1", 2),
        (["--weights", "1"], "--average", 2),
        *((["--average", 1, "--weights", weights], "above zero", 2) for weights in ("1,0", "1,-1", "nan,1", "a,b")),
        (["--average", "1..9"], "has no step 9", 3),
    ],
)
def test_bad_ranges_and_weights(tmp_path, options, said, code):
    saved(tmp_path / "s", [{"w": noise(step, 50)} for step in (1, 2)])
    assert said in failure("export", tmp_path / "s", 2, tmp_path / "out", *options, code=code)


def test_windows_cut_tensors_of_any_type_and_pieces(monkeypatch):
    from casckpt._files.catalog import NamedTensor
    from casckpt._files.export.average import Term, means
    from casckpt._format.contents import CHUNK_SIZE, ID_SIZE, Blob, Piece, Tensor

    class Chunks(list):
        def blob(self, array):
            data, first = array.tobytes(), len(self)
            self += [data[at : at + CHUNK_SIZE] for at in range(0, len(data), CHUNK_SIZE)]
            ids = b"".join(number.to_bytes(ID_SIZE, "big") for number in range(first, len(self)))
            return Blob("w", array.dtype.name, len(data), ids if len(data) > 64 else data)

        def stream(self, blobs):
            for blob in blobs:
                yield from [self[int.from_bytes(each, "big")] for each in blob.ids] or [blob.stored]

    monkeypatch.setattr("casckpt._files.export.average._WINDOW", 1 << 19)
    count, chunks, terms, arrays = (3 << 19) + 3, Chunks(), [], []
    for seed, (dtype, cuts) in enumerate([("f4", []), ("f2", [5, 700_001]), ("f8", [1 << 19, (1 << 20) + 2])]):
        arrays.append(noise(seed, count).astype(dtype))
        parts = zip([0, *cuts], np.split(arrays[-1], cuts), strict=True)
        pieces = [Piece((start,), part.shape, chunks.blob(part)) for start, part in parts]
        terms.append(Term("", {"w": NamedTensor("w", Tensor(arrays[-1].dtype.name, (count,), "", pieces))}, chunks, 1))
    (piece,) = means(terms, lambda entry: "float64")["w"].pieces
    np.testing.assert_array_equal(np.frombuffer(piece.blob.read(0, 8 * count)), sum(a.astype("f8") for a in arrays) / 3)
