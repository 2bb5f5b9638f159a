"""Small files that would cost a parser far more time or memory than their size.

Where a limit shows in the result, a case is just large enough to pass it. In the others, a failure is a hang.
"""

import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import casckpt
from casckpt._files.stored import StoredFiles

pytestmark = pytest.mark.usefixtures("without_syncing")

COLLIDING = [number * (2**61 - 1) for number in range(1, 1001)]
MEGABYTE = 1 << 20


def text(value):
    return b"X" + len(value).to_bytes(4, "little") + value.encode()


def number(value):
    digits = pickle.encode_long(value)
    return b"\x8b" + len(digits).to_bytes(4, "little") + digits


def call(name, *arguments):
    module, _, function = name.rpartition(".")
    return f"c{module}\n{function}\n".encode() + tuple_of(*arguments) + b"R"


def tuple_of(*items):
    return b"(" + b"".join(items) + b"t"


def list_of(*items):
    return b"](" + b"".join(items) + b"e"


def dict_of(*keys_and_values):
    return b"}(" + b"".join(keys_and_values) + b"u"


def instance(name, *keys_and_values, **fields):
    named = (text(key) + value for key, value in fields.items())
    return call(name) + dict_of(*keys_and_values, *named) + b"b"


def repeated(value, times, slot=0):
    """The value once, and then references to it."""
    return value + b"q%c" % slot + b"h%c" % slot * (times - 1)


def shared_pairs(depth, leaf=b"N"):
    return leaf + b"q\x00h\x00\x86" * depth


def storage(key=text("0"), count=number(4), more=b""):  # noqa: B008
    return tuple_of(text("storage"), b"ctorch\nFloatStorage\n", key, text("cpu"), count, more) + b"Q"


def tensor(saved=None):
    shape, strides = tuple_of(number(4)), tuple_of(number(1))
    return call("torch._utils._rebuild_tensor_v2", saved or storage(), number(0), shape, strides, b"\x89", b"}")


def torch_file(value):
    """A dict with a tensor `w`, and the value beside it."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", dict_of(text("w"), tensor(), text("value"), value) + b".")
        archive.writestr("archive/data/0", bytes(16))
    return buffer.getvalue()


def tensors_found(tmp_path, files):
    """Saves the files, and checks that they come back."""
    (tmp_path / "in").mkdir()
    for name, data in files.items():
        (tmp_path / "in" / name).write_bytes(data)
    with casckpt.Store(tmp_path / "store") as store:
        store.save(tmp_path / "in", 1)
        found = len(store.show(1).tensors)
        store.restore(1, tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files
    return found


LONG = text("a" * MEGABYTE)
MANY_ATTRIBUTES = dict_of(repeated(b"N", 2000))
REFUSED = {
    "pairs in a path": lambda: call("pathlib.PosixPath", shared_pairs(45)),
    "pairs in a device": lambda: call("torch.device", text("cuda"), shared_pairs(45)),
    "pairs as a key": lambda: dict_of(shared_pairs(45), b"N"),
    "tensors in pairs": lambda: shared_pairs(45, tensor()),
    "colliding keys": lambda: dict_of(*(number(key) + b"N" for key in COLLIDING)),
    "colliding members": lambda: b"(" + b"".join(map(number, COLLIDING)) + b"\x91",
    "colliding memo slots": lambda: b"N" + b"".join(b"p%d\n" % key for key in COLLIDING),
    "a long text many times in a key": lambda: dict_of(tuple_of(repeated(LONG, 20_000)), b"N"),
    "a long text many times in a path": lambda: call("pathlib.PosixPath", repeated(LONG, 20_000)),
    "a long number many times in a set": lambda: b"(" + repeated(number(1 << 8 * MEGABYTE), 200) + b"\x91",
    "a long class name": lambda: list_of(repeated(LONG + text("C") + b"\x93)R", 10)),
    "many unnamed attributes": lambda: list_of(repeated(call("m.C") + MANY_ATTRIBUTES + b"b", 2000, slot=1)),
    "a long storage size": lambda: list_of(storage(count=number(1 << 8 * MEGABYTE))[:-1] + b"q\0Q", b"h\0Q" * 200_000),
}
UNDERSTOOD = {
    "nothing odd": lambda: call("pathlib.PosixPath", text("a"), text("b")),
    "a long text many times": lambda: list_of(repeated(LONG, 20_000)),
    "keys that all become one": lambda: dict_of(*[call("m.C") + b"N"] * 1000),
    "a state of many dicts": lambda: call("m.C") + tuple_of(repeated(dict_of(b"NN" * 10), 3)) + b"b",
    "a long storage id": lambda: list_of(repeated(tensor(storage(more=b"N" * 500_000)), 5000)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_costly_pickle_is_stored_as_plain_bytes(tmp_path, case):
    assert tensors_found(tmp_path, {"s.pt": torch_file(REFUSED[case]())}) == 0


@pytest.mark.parametrize("case", UNDERSTOOD)
def test_sharing_that_costs_little_is_understood(tmp_path, case):
    assert tensors_found(tmp_path, {"s.pt": torch_file(UNDERSTOOD[case]())}) >= 1


def test_each_small_file_costs_little(tmp_path):
    assert tensors_found(tmp_path, {f"{index}.pt": torch_file(shared_pairs(24)) for index in range(10)}) == 0


@pytest.mark.parametrize("protocol", [2, 5])
def test_an_array_that_is_named_many_times_is_held_once(tmp_path, protocol):
    array, times = np.random.default_rng(0).random(MEGABYTE // 8), 300
    with zipfile.ZipFile(tmp_path / "s.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"w": [array] * times}, protocol))
    with casckpt.Store(tmp_path / "store") as store:
        store.save(tmp_path / "s.pt", 0)  # Imports are slow under tracemalloc.
        store.load(0)
        tracemalloc.start()
        try:
            store.save(tmp_path / "s.pt", 1)
            state = store.load(1)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 100 * MEGABYTE
    assert len(state["w"]) == times and state["w"][0] is state["w"][-1] and np.array_equal(state["w"][0], array)


def test_columns_of_one_matrix_are_loaded_with_one_read_of_it(tmp_path, monkeypatch):
    matrix = np.random.default_rng(0).random((25_000, 100), np.float32)
    saved = storage(count=number(matrix.size))
    shape, strides = tuple_of(number(len(matrix))), tuple_of(number(100))
    columns = (call("torch._utils._rebuild_tensor", saved, number(index), shape, strides) for index in range(100))
    with zipfile.ZipFile(tmp_path / "s.pt", "w") as archive:
        archive.writestr("archive/data.pkl", dict_of(text("columns"), list_of(*columns)) + b".")
        archive.writestr("archive/data/0", matrix.tobytes())
    fetched, fetch = [], StoredFiles._fetch_chunk
    monkeypatch.setattr(StoredFiles, "_fetch_chunk", lambda *args: fetched.append(args) or fetch(*args))
    with casckpt.Store(tmp_path / "store") as store:
        store.save(tmp_path / "s.pt", 1)
        assert np.array_equal(np.stack(store.load(1)["columns"]), matrix.T)
    assert len(fetched) < 10


def test_a_long_name_that_looks_like_a_moment(tmp_path):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = json.dumps({"state." * 500_000 + "exp_avg": entry}).encode()
    assert tensors_found(tmp_path, {"s.safetensors": len(header).to_bytes(8, "little") + header + b"\0"}) == 1


def dcp_metadata(size, name=text("w"), file=text("0.distcp"), entry=call("m.Bytes"), items=1, paths=b"}"):  # noqa: B008
    index = instance("m.Index", fqn=text("w"))
    where = instance("m.Info", relative_path=file, offset=number(0), length=number(size))
    storage_data = dict_of(index + b"q\0", where + b"q\1", b"h\0h\1" * (items - 1))
    fields = {"state_dict_metadata": dict_of(name, entry), "storage_data": storage_data, "planner_data": paths}
    return instance("m.Metadata", **fields) + b"."


ODD_METADATA = {
    "pairs as a name": lambda: {"name": shared_pairs(45)},
    "a deep name": lambda: {"name": b")" + b"\x85" * 200_000},
    "pairs as a file": lambda: {"file": shared_pairs(45)},
    "colliding paths": lambda: {"paths": dict_of(*(number(key) + b"N" for key in COLLIDING))},
    "one item many times": lambda: {"items": 3},
    "many attributes": lambda: {
        "entry": call("m.C") + MANY_ATTRIBUTES + b"bq\1" + (text("w") + b"h\1") * 50,
    },
}


@pytest.mark.parametrize("case", [None, *ODD_METADATA])
def test_costly_dcp_metadata_leaves_its_files_as_plain_bytes(tmp_path, case):
    item = torch_file(b"N")
    metadata = dcp_metadata(len(item), **(ODD_METADATA[case]() if case else {}))
    assert tensors_found(tmp_path, {"0.distcp": item, ".metadata": metadata}) == (case is None)
