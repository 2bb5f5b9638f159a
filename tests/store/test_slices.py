"""`Store.open`: slices are what numpy would give, and cost only the chunks that they touch."""

import random
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import pytest

from casckpt import DamagedError, Keep, NotFoundError, Run, Store
from casckpt._backends.urls import open_backend
from casckpt._format.contents import CHUNK_SIZE, Contents, LiveBlob, Piece, Tensor
from casckpt._store.history.commit import Draft, Lineage
from casckpt._store.history.history import History
from casckpt._store.repo import chunks, writer
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.repo import Repository
from tests.helpers.runs import flip_a_bit, index_of, noise

pytestmark = pytest.mark.usefixtures("without_syncing")


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.int64).reshape(shape)


def save(path, state, step=1, **options):
    with Run(path, threads=1, **options) as run:
        run.save(step, state)
    return Store(path)


def random_index(chance, shape):
    def item(size):
        ends = (chance.choice([None, chance.randint(-size - 2, size + 2)]) for _ in range(2))
        if size and chance.random() < 0.3:
            return chance.randrange(-size, size)
        return slice(*ends, chance.choice([None, None, 2, 7, -1, -3, size + 1]))

    items = [item(size) for size in shape]
    start = chance.randint(0, len(items))
    end = chance.randint(start, len(items))
    form = chance.randrange(5)
    if form == 0:
        items[start:end] = [...]
    elif form == 1:
        items = [*items[:start], None, *items[start:end]]
    elif form == 2 and shape and shape[0]:
        items[0] = [chance.randrange(-shape[0], shape[0]) for _ in range(3)]
    return tuple(items)


def assert_same(found, expected):
    assert (type(found), found.shape, found.dtype) == (type(expected), expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


def assert_slices_like(lazy, array, count=40):
    chance = random.Random(0)
    assert (lazy.shape, lazy.dtype) == (array.shape, array.dtype)
    assert_same(np.asarray(lazy), array)
    for index in (random_index(chance, array.shape) for _ in range(count)):
        assert_same(lazy[index], array[index])


def test_slices_are_what_numpy_gives(tmp_path):
    arrays = {
        "cube": numbered(53, 101, 103),
        "long rows": numbered(2, 300_001),
        "short tail": numbered(CHUNK_SIZE // 8 + 1),
        "bf16": noise(0, 600).astype(ml_dtypes.bfloat16).reshape(20, 30),
        "inline": np.array([[True, False, True]]),
        "single": np.array(2.5),
        "empty": np.zeros((3, 0, 2), np.float32),
    }
    step = save(tmp_path, {"model": arrays, "epoch": 3}).open()
    assert isinstance(step, Mapping) and list(step) == [f"model.{name}" for name in arrays]
    for name, array in arrays.items():
        assert_slices_like(step[f"model.{name}"], array)
    cube = step["model/cube"]
    for index in (np.int64(3), np.array([[1, 2], [52, 1]]), [], range(3), (slice(np.int32(2), None), np.array(4))):
        assert_same(cube[index], arrays["cube"][index])
    assert len(cube) == len(list(cube)) == 53
    cube[0][:] = -1
    assert_same(cube[0], arrays["cube"][0])


def test_a_rounded_tensor_comes_in_its_own_dtype(tmp_path):
    array = noise(0, 1_200_000).reshape(1200, 1000)
    step = save(tmp_path, {"moments": array}, precision={"moments": "bf16"}).open()
    assert_slices_like(step["moments"], array.astype(ml_dtypes.bfloat16).astype(np.float32), 10)


def save_in_shards(path, array, cuts):
    """As ranks would: one piece for each box of a grid."""
    pieces = []
    for rows in zip([0, *cuts[0]], [*cuts[0], array.shape[0]], strict=True):
        for columns in zip([0, *cuts[1]], [*cuts[1], array.shape[1]], strict=True):
            part = array[slice(*rows), slice(*columns)]
            blob = LiveBlob(
                f"w{len(pieces)}", "int64", part.nbytes, lambda at, n, part=part: part.tobytes()[at : at + n]
            )
            pieces.append(Piece((rows[0], columns[0]), part.shape, blob))
    draft = Draft(1, Contents({"w": Tensor("int64", array.shape, "numpy", pieces)}))
    repo = Repository(open_backend(path), 0)
    Lineage(History("main"), None).commit(repo, draft, lambda writer: draft.store(Bases(True), writer))


def chunks_read(monkeypatch):
    """A list that gains the id of each chunk that is decoded."""
    ids, decodes = [], chunks.decodes
    monkeypatch.setattr(chunks, "decodes", lambda chain, *rest: ids.append(chain[-1].id) or decodes(chain, *rest))
    return ids


def test_a_sharded_tensor(tmp_path, monkeypatch):
    array = numbered(900, 700)
    save_in_shards(tmp_path, array, ([1, 800], [3, 500]))
    assert_slices_like(Store(tmp_path).open()["w"], array)
    read = chunks_read(monkeypatch)
    assert_same(Store(tmp_path).open()["w"][790:810, 10:20], array[790:810, 10:20])
    assert len(read) == 2


def test_tensors_inside_files(tmp_path):
    import torch
    from safetensors.numpy import save_file

    buffer, folder = numbered(600, 1000), tmp_path / "checkpoint-1"
    folder.mkdir()
    whole = torch.from_numpy(buffer)
    views = {"turned": whole.T, "part": whole[100:500:3, 7:], "spread": whole[5, :9].expand(4, 9)}
    torch.save(views, folder / "views.pt")
    save_file({"layer.weight": buffer}, folder / "model.safetensors")
    np.save(folder / "fortran.npy", np.asfortranarray(buffer))
    store = Store(tmp_path / "store")
    store.save(folder)
    step = store.open()
    assert list(step) == [tensor.path for tensor in store.show().tensors]
    expected = {f"views.pt/{name}": view.numpy() for name, view in views.items()}
    for path, array in (expected | {"model.safetensors/layer.weight": buffer, "fortran.npy": buffer}).items():
        assert_slices_like(step[path], array, 15)


def test_a_slice_from_a_bucket_costs_its_chunks_and_their_links(tmp_path, s3_proxy):
    url, weights = s3_proxy.new_url(), noise(0, 4 << 20).astype(np.float16).reshape(4096, 1024)
    with Run(tmp_path, remotes=[url]) as run:
        for number in range(3):
            weights.view(np.uint16)[:, number::100] ^= 1
            run.save(number, {"weights": weights})
            run.wait()
    index = index_of(tmp_path)
    chains = [index.delta_chain(chunks.chunk_id(part.tobytes())) for part in np.split(weights, 4)]
    assert [len(chain) for chain in chains] == [3] * 4
    for taken, touched in [(np.s_[5], [0]), (np.s_[1023:1025, :3], [0, 1]), (np.s_[::3072], [0, 3]), (np.s_[9:9], [])]:
        s3_proxy.reset_counts()
        lazy = Store(url).open()["weights"]
        assert s3_proxy.count("packs") == 0
        assert_same(lazy[taken], weights[taken])
        needed = sum(link.length for number in touched for link in chains[number])
        assert needed <= s3_proxy.bytes_down < needed + 20_000
        s3_proxy.reset_counts()
        lazy[taken]
        assert s3_proxy.count() == 0


def test_a_slice_of_a_step_in_many_packs_reads_few_of_their_indexes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PACK_SIZE", 1)
    # Large enough to outweigh the random generators, whose size depends on what this process has imported and drawn.
    arrays = {f"layer{number}": noise(number, 5000) for number in range(150)}
    save(tmp_path, arrays)
    for name in ("layer0", "layer77", "layer149"):
        store = Store(tmp_path)
        assert_same(store.open()[name][3:9], arrays[name][3:9])
        assert len(store._repo.index.read) <= 24 < len(store._repo.index.packs) / 6
    step = store.open()
    assert all(np.array_equal(step[name], array) for name, array in arrays.items())


def test_a_slice_goes_through_the_cache(tmp_path):
    array = noise(0)
    save(tmp_path / "store", {"w": array})
    Store(tmp_path / "store", cache=tmp_path / "cache").open()["w"][:5]
    for pack in tmp_path.glob("store/packs/*/*"):
        flip_a_bit(pack)
    assert_same(Store(tmp_path / "store", cache=tmp_path / "cache").open()["w"][-5:], array[-5:])
    with pytest.raises(DamagedError, match="'w'"):
        Store(tmp_path / "store").open()["w"][0]


def test_an_open_step_outlasts_a_collection_but_not_its_own_removal(tmp_path):
    frozen = noise(0)
    store = save(tmp_path, {"frozen": frozen, "a": noise(1, 9000), "b": noise(2, 9000)}, keep=Keep(last=1))
    step = store.open()
    step["a"][0]
    save(tmp_path, {"frozen": frozen}, 2, keep=Keep(last=1))
    assert_same(step["frozen"][...], frozen)
    with pytest.raises(NotFoundError, match=r"step 1 .* was removed"):
        step["b"][0]


def test_bad_paths_and_indices(tmp_path):
    step = save(tmp_path, {"model": {"w": numbered(4, 5)}}).open()
    assert "model" not in step and 3 not in step and step.get("w") is None
    with pytest.raises(KeyError, match=r"^step 1 of run 'main' has no tensor 'w'; it has 'model.w'$"):
        step["w"]
    with pytest.raises(TypeError):
        step["model.w"][0] = 1
    for index in (4, -5, (0, 5), (0, 0, 0), (..., ...), [1, 4]):
        with pytest.raises(IndexError, match=r"'model.w'.* \(4, 5\)"):
            step["model.w"][index]
    for index in (1.0, "0", True, [True] * 4, (0, [1, 2])):
        with pytest.raises(ValueError, match="takes integers, slices"):
            step["model.w"][index]
