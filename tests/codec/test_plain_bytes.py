"""Bytes outside tensors are cut by their content, so that they are shared even after they have moved."""

import io
import json
import random
import zipfile

import numpy as np
import pytest

import casckpt
from casckpt._codec.cutting import first_cut
from tests.helpers.commands import contents_of

pytestmark = pytest.mark.usefixtures("without_syncing")

MIB = 1 << 20


def gguf(name, weights):
    """A GGUF file with one setting and one tensor of bytes. Its data starts at a multiple of 32."""

    def string(text):
        return len(text).to_bytes(8, "little") + text.encode()

    def numbers(width, *values):
        return b"".join(value.to_bytes(width, "little") for value in values)

    header = b"GGUF" + numbers(4, 3) + numbers(8, 1, 1) + string("general.name") + numbers(4, 8) + string(name)
    header += string("weight") + numbers(4, 1) + numbers(8, len(weights)) + numbers(4, 24) + numbers(8, 0)
    return header + bytes(-len(header) % 32) + weights


def added_by_each(tmp_path, *versions):
    (folder := tmp_path / "in").mkdir()
    added = []
    with casckpt.Store(tmp_path / "store") as store:
        for step, data in enumerate(versions):
            (folder / "file").write_bytes(data)
            added.append(store.save(folder, step).added_size)
        store.restore("latest", tmp_path / "out")
    assert contents_of(tmp_path / "out") == contents_of(folder)
    return added


def test_a_gguf_file_whose_header_grew_shares_all_but_one_chunk(tmp_path):
    weights = random.Random(0).randbytes(10 * MIB)
    before, after = gguf("model", weights), gguf("model" + "x" * 32, weights)
    assert len(after) == len(before) + 32
    first, grown, again = added_by_each(tmp_path, before, after, after)
    assert first > 10 * MIB and grown < 2.01 * MIB and again < 2000


def test_text_that_lost_its_middle_shares_the_rest(tmp_path):
    text = json.dumps(np.random.default_rng(0).integers(1 << 60, size=MIB // 2).tolist()).encode()
    first, shortened = added_by_each(tmp_path, text, text[: 5 * MIB] + text[5 * MIB + 1234 :])
    assert shortened < first / 3


@pytest.mark.parametrize("size", [0, 2 * MIB, 2 * MIB + 1, 5 * MIB])
@pytest.mark.parametrize("pattern", [b"\0", b"\0\5"], ids=["no anchors", "only anchors"])
def test_any_bytes_come_back(tmp_path, size, pattern):
    added_by_each(tmp_path, (pattern * size)[:size])


def test_the_cuts_stay_where_stores_have_them():
    data = random.Random(0).randbytes(4 * MIB)
    assert [first_cut(data[start : start + 2 * MIB]) for start in (0, 32, 2 * MIB)] == [1255234, 1255202, 1811920]


def test_a_token_is_found_across_a_cut(tmp_path):
    token = b"hf_" + b"a" * 20 + b"d" * 14
    data = bytes(3 * MIB // 2) + token + bytes(MIB)
    assert 0 < first_cut(data[: 2 * MIB]) - data.index(token) < len(token)
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(casckpt.CasckptError, match="access token"):
        casckpt.Store(tmp_path / "store").save(tmp_path / "file", 1)


def test_values_are_read_from_a_file_with_many_plain_bytes(tmp_path):
    arrays = {name: np.random.default_rng(0).random(size) for name, size in (("a", 1000), ("b", 400_000))}
    with zipfile.ZipFile(tmp_path / "s.npz", "w") as archive:
        for name, array in arrays.items():
            np.save(buffer := io.BytesIO(), array.reshape(20, -1).T)
            archive.writestr(f"{name}.npy", buffer.getvalue())
            archive.writestr(f"{name}.other", random.Random(name).randbytes(3 * MIB))
    with casckpt.Store(tmp_path / "store") as store, pytest.warns(match="plain values"):
        store.save(tmp_path / "s.npz", 1)
        loaded = store.load(1)
    assert all(np.array_equal(loaded[name], array.reshape(20, -1).T) for name, array in arrays.items())
