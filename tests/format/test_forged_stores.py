"""Stores from strangers: every hash is right, and nothing else need be."""

import os
import random
import shutil
import tracemalloc
from contextlib import contextmanager

import msgpack
import pytest

from casckpt import CasckptError, DamagedError, Run, Store
from casckpt._format.body import parse_body
from casckpt._format.names import PackName
from casckpt._format.pack import checksums
from tests.helpers import forgery
from tests.helpers.forgery import BYSTANDER, FORGED_ID, seal
from tests.helpers.stores import assert_exact, save_steps, sizes_in, sound_steps, state_of

pytestmark = pytest.mark.usefixtures("without_syncing")

MIB = 1 << 20
SAME_HASH = [number * (2**61 - 1) for number in range(1, 100)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return forgery.make_original(tmp_path_factory.mktemp("original"))


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "store")


@contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def sealed_body(body, version=3):
    return seal({2: b"M", 3: b"B"}[version], msgpack.packb(body))


def forge(store, record=(), body=(), body_frame=None, version=3, **renamed):
    old_record, old_body = forgery.read_manifest(store)
    body = old_body | dict(body)
    body_frame = body_frame or sealed_body(forgery.as_format_2(body) if version == 2 else body, version)
    forgery.replace_manifest(store, seal(b"r", msgpack.packb(old_record | dict(record))), body_frame, **renamed)


def nested(depth):
    return None if not depth else [0, nested(depth - 1)]


def big(number):
    return [5, number.to_bytes(number.bit_length() // 8 + 1, "little")]


def one_tensor(dtype, shape, *pieces):
    """Each piece is its name, its type, its stored bytes, and perhaps its start and shape."""
    layout = [dtype, shape, "numpy", [[piece[1], *piece[3:]] for piece in pieces]]
    blobs = {"names": [p[0] for p in pieces], "stored": [p[2] for p in pieces], "flaws": [None] * len(pieces)}
    return {"layouts": [layout], "tensors": [0], "metas": [None], **blobs, "tree": [7, 0], "rng": None, "files": []}


def one_file(path="a", mode=0o644, mtime=None, link=None, rest=([0, b""],), spans=()):
    return {"files": [[path, mode, mtime, link, "a", rest, spans]]}


def array_of(count):
    return b"\xdd" + count.to_bytes(4, "big")


@pytest.mark.parametrize("version", [2, 3])
def test_a_forgery_that_changes_nothing_loads(store, version):
    forge(store, version=version)
    assert Store(store).load()["plain"] == forgery.rich_state()["plain"]
    assert Store(store).verify().damaged == ()


FRAMES = {
    "decodes past 256 MiB": (lambda: seal(b"B", bytes(256 * MIB + 1)), "decoded size"),
    "expands too far": (lambda: seal(b"B", array_of(8 * MIB) + b"\x90" * 8 * MIB, padded=False), "decoded size"),
    "arrays claim more than follows": (lambda: seal(b"B", array_of(MIB) * 400 + bytes(MIB)), "malformed"),
    "nested 100,000 deep": (lambda: seal(b"B", b"\x91" * 100_000 + b"\0"), "nested"),
    "another kind of frame": (lambda: seal(b"i", b"\0"), "hash"),
}


@pytest.mark.parametrize("case", FRAMES)
def test_a_frame_past_a_limit_is_refused_in_little_memory(store, case):
    make, reason = FRAMES[case]
    forge(store, body_frame=make())
    with memory_below(32 * MIB), pytest.raises(DamagedError, match=reason):
        Store(store).load()


BODIES = {
    "nested more than": {"tree": nested(112)},
    "too many dimensions": one_tensor("uint8", [1] * 65, ["a", "uint8", b"x"]),
    "too large": one_tensor("uint8", [2**40, 2**40, 0], ["a", "uint8", b""]),
    "size and its chunks disagree": one_tensor("uint8", [2**50], ["a", "uint8", bytes(32)]),
    "unknown dtype": one_tensor("object", [1], ["a", "object", bytes(8)]),
    "another dtype": one_tensor("int32", [1], ["a", "int8", b"x"]),
    "outside its tensor": one_tensor("uint8", [2], ["a", "uint8", b"xx", [1], [2]]),
    "do not cover": one_tensor("uint8", [2], *[["a", "uint8", b"x", [0], [1]]] * 2),
    "sharded along too many": one_tensor("uint8", [2] * 7, ["a", "uint8", b"x", [0] * 7, [1] * 7]),
    "same hash": {"tree": [2, *map(big, SAME_HASH)]},
    "key or setting is too large": {"config": [4, "lr", big(10**5000)]},
    "outside its file": one_file(spans=[[2**62, "w", 0]]),
    "overlap": one_file(spans=[[0, "w", 0]] * 2),
    "ExtType": {"tree": msgpack.ExtType(1, b"cos\nsystem\n")},
}
ONE_BYTE = one_tensor("uint8", [1], ["a", "uint8", b"x"])
ONLY_IN_FORMAT_3 = {
    "columns differ in length": ONE_BYTE | {"tensors": [0, 0], "metas": [None, None]},
    "column of names holds": ONE_BYTE | {"names": [1]},
    "unknown flaw": ONE_BYTE | {"flaws": [2]},
    "malformed: -1": ONE_BYTE | {"tensors": [-1]},
    "more than permission bits": one_file(mode=0o4755),
    "time is out of range": one_file(mtime=2**63),
    "a link has bytes": one_file(link="b"),
}


@pytest.mark.parametrize(
    ("reason", "version"), [*((reason, 2) for reason in BODIES), *((reason, 3) for reason in BODIES | ONLY_IN_FORMAT_3)]
)
def test_a_malformed_body_is_refused_and_stops_collection(store, reason, version):
    forge(store, body=(BODIES | ONLY_IN_FORMAT_3)[reason], version=version)
    before = sizes_in(store)
    for use in (Store(store).load, Store(store).gc):
        with pytest.raises(DamagedError, match=reason):
            use()
    assert [(damage.run, damage.step) for damage in Store(store).verify().damaged] == [("main", 1)]
    assert sizes_in(store) == before


@pytest.mark.parametrize(("value", "reason"), [(set(SAME_HASH), "same hash"), ({2**9000}, "8192 bits")], ids=[0, 1])
def test_what_would_be_refused_on_loading_is_refused_on_saving(tmp_path, value, reason):
    with Run(tmp_path, background=False) as run, pytest.raises(CasckptError, match=reason):
        run.save(1, {"value": value})
    assert Store(tmp_path).ls() == []


def test_honest_values_near_the_limits_load(tmp_path):
    state = {"zeros": [0] * 50_000, "text": "a" * MIB, "mask": 2**20000, "powers": {2.0**n for n in range(-999, 999)}}
    with Run(tmp_path) as run:
        run.save(1, state)
    assert Store(tmp_path).load() == state


@pytest.mark.parametrize(("tensors", "pieces", "reason"), [(2**22 + 1, 0, "over 4,194,304"), (50_000, 5000, "differ")])
def test_a_layout_that_is_used_very_often_is_refused_in_little_memory(store, tensors, pieces, reason):
    body = one_tensor("uint8", [0], *[["a", "uint8", b""]] * pieces)
    forge(store, body=body | {"tensors": [0] * tensors})
    with memory_below(64 * MIB), pytest.raises(DamagedError, match=reason):
        Store(store).load()


def test_a_tensor_larger_than_memory_is_refused(store):
    ids = random.Random(0).randbytes(32 * 2**17)
    body = one_tensor("uint8", [2**38], ["a", "uint8", ids])
    columns = {key: body[key] * 4 for key in ("tensors", "metas", "names", "stored", "flaws")}
    forge(store, body=body | columns | {"tree": [0, *([7, number] for number in range(4))]})
    with memory_below(100 * MIB), pytest.raises(CasckptError, match="memory"):
        Store(store).load()


@pytest.mark.parametrize("path", ["../escaped", "a/../../escaped", "{outside}/escaped", "", "a\0b", "a/" * 300 + "b"])
def test_files_stay_inside_the_folder(store, tmp_path, path):
    forge(store, body=one_file(path.format(outside=tmp_path), rest=[[1, b"x"]]))
    with pytest.raises(DamagedError, match="not a path inside"):
        Store(store).restore(1, tmp_path / "out")
    assert os.listdir(tmp_path) == ["store"]


def test_nothing_is_imported_by_name(store):
    forge(store, body={"tree": [8, "antigravity.fly", None, None]})
    with pytest.raises(CasckptError, match="unknown kind"):
        Store(store).load()


@pytest.mark.parametrize("sizes", [(17 * MIB, 18 * MIB), (100, 300 * MIB), (10**19 - 2, 10**19 - 1), (100, 50)])
def test_a_manifest_past_the_limit_is_not_read(store, sizes):
    path, name = forgery.only_manifest(store)
    os.truncate(path, 300 * MIB)
    path.rename(store / name._replace(record_size=sizes[0], size=sizes[1]).with_path().path)
    with memory_below(8 * MIB), pytest.raises(DamagedError, match="outside the limits"):
        Store(store).load()


@pytest.mark.parametrize("sequence", [2**63 - 1, 10**19 - 1])
def test_no_save_is_acknowledged_that_could_not_be_found_again(store, sequence):
    forge(store, record={"sequence": sequence}, sequence=sequence)
    with Run(store, background=False) as run, pytest.raises(DamagedError, match="impossible sequence"):
        run.save(2, state_of(2))


@pytest.mark.parametrize("sizes", [(1, 300 * MIB), (10**19 - 200, 10**19 - 1), (50, 10)])
def test_a_pack_whose_name_lies_is_ignored_and_collected(store, sizes):
    path = store / PackName.make(FORGED_ID, *sizes).path
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.truncate(path, 300 * MIB)
    with memory_below(16 * MIB):
        assert Store(store, threads=1).verify().damaged == ()
    Store(store).gc()
    assert not path.exists()


INDEXES = {
    "too many chunks": lambda rows: [[bytes(32), 1, 1, 0]] * (2**16 + 1),
    "a chunk too large": lambda rows: [[rows[0][0], 2 * MIB + 1, 100, 0]],
    "an encoding too long": lambda rows: [[rows[0][0], 1, MIB, 0]],
    "honest ids with other bytes": lambda rows: rows,
    "honest ids with other bytes that pass their checksums": lambda rows: [
        [*row[:3], *checksums([bytes(row[2])])] for row in rows
    ],
    "honest ids with other sizes": lambda rows: [[chunk, size + 1, *rest] for chunk, size, *rest in rows],
    "a delta on itself": lambda rows: [[*row, row[0], 1, 1] for row in rows],
    "deltas on each other": lambda rows: [[*row, rows[at - 1][0], 1, 1] for at, row in enumerate(rows)],
}


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    save_steps(folder := tmp_path_factory.mktemp("two steps"), [1, 2])
    return folder


@pytest.mark.parametrize("case", INDEXES)
def test_a_forged_pack_harms_no_honest_step(two_steps, tmp_path, case):
    shutil.copytree(two_steps, tmp_path, dirs_exist_ok=True)
    rows = INDEXES[case](forgery.read_packs(tmp_path)[0][2][1])
    forgery.add_pack(tmp_path, bytes(sum(row[2] for row in rows)), seal(b"I", msgpack.packb([FORGED_ID, rows])))
    assert sound_steps(tmp_path) == [1, 2]
    Store(tmp_path).gc()
    save_steps(tmp_path, [3])
    assert sound_steps(tmp_path) == [1, 2, 3]


def test_a_wrong_size_for_an_honest_chunk_damages_only_the_manifest_that_gives_it(store):
    chunk, size, *_ = forgery.read_packs(store)[0][2][1][0]
    forge(store, body=one_tensor("uint8", [size + 1], ["a", "uint8", chunk]))
    assert [damage.run for damage in Store(store).verify().damaged] == ["main"]
    with pytest.raises(DamagedError):
        Store(store).load()


@pytest.mark.parametrize("folder", ["steps/main", "packs", "writers"])
def test_a_linked_folder_is_refused_so_that_nothing_outside_is_touched_or_overlooked(store, tmp_path, folder):
    (store / folder).rename(tmp_path / "outside")
    (store / folder).symlink_to(tmp_path / "outside")
    (tmp_path / "outside" / "precious.tmp").touch()
    before = sizes_in(tmp_path)
    for use in (Store(store).gc, lambda: save_steps(store, [2], background=False)):
        with pytest.raises(CasckptError, match="is a link"):
            use()
    assert sizes_in(tmp_path) == before


def test_a_pipe_in_place_of_a_manifest_does_not_hang(store):
    path, _ = forgery.only_manifest(store)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(DamagedError):
        Store(store).load()
    assert_exact(Store(store).load(run=BYSTANDER), 2)


@pytest.mark.parametrize(("seed", "version"), [(0, 2), (1, 3)])
def test_mutated_manifests_give_only_casckpt_errors(original, tmp_path, seed, version):
    rng, (record, body), used = random.Random(seed), forgery.read_manifest(original), 0
    body = forgery.as_format_2(body) if version == 2 else body
    while used < 8:
        parts = (forgery.mutated(record, rng), body) if used % 4 == 0 else (record, forgery.mutated(body, rng))
        frames = seal(b"r", msgpack.packb(parts[0])), sealed_body(parts[1], version)
        try:
            parse_body(frames[1])
        except DamagedError:
            continue
        used += 1
        store = shutil.copytree(original, tmp_path / str(used) / "store")
        forgery.replace_manifest(store, *frames)
        forgery.use_every_way(store, store.parent)
