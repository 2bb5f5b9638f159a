"""Stores whose hashes are right and whose contents are whatever one likes. Also used by bench/fuzz/store.py."""

import copy
import warnings
from collections import Counter, OrderedDict, deque
from contextlib import suppress
from pathlib import Path

import msgpack
import numpy as np
import zstandard
from blake3 import blake3

from casckpt import CasckptError, Keep, Run, Store
from casckpt._format.names import ManifestName, PackName
from tests.helpers.second_reader import in_rows
from tests.helpers.stores import assert_exact, save_steps, state_of

_OF_DAMAGE = ".*(damaged|cannot be read|are lost|in no file|is loaded as a dict|nothing is unpickled|left out)"
BYSTANDER = "bystander"


def seal(letter, packed, padded=True):
    """A frame, written from the description of the format."""
    head = b"CASCKPT" + letter + zstandard.compress(packed).ljust(len(packed) // 32 * padded, b"\0")
    return head + blake3(head).digest()


def unseal(frame):
    return msgpack.unpackb(zstandard.decompress(frame[8:-32]))


def rich_state():
    state = state_of(1, 300)
    plain = [None, True, -(2**70), 1.5, 2j, "é", b"x", (1, {2}), frozenset({(3,)}), range(3), bytearray(b"y")]
    typed = OrderedDict(a=Counter("aab"), b=deque([1], 4), c=np.float16(1), d=np.dtype("int8"))
    return state | {"tied": state["frozen"], "plain": plain, "typed": typed, "rng": np.random.default_rng(0)}


def make_original(folder):
    """A store in which the run "main" has one step with most kinds of value, beside an honest run."""
    files = folder / "files"
    (files / "empty").mkdir(parents=True)
    np.save(files / "w.npy", np.arange(40, dtype=np.float32))
    save_steps(folder / "store", [1, 2], name=BYSTANDER)
    with Run(folder / "store", keep=Keep(best="loss"), config={"lr": 0.1}, precision={"weights": "bf16"}) as run:
        run.save(1, rich_state(), metrics={"loss": 1.0}, tags="first", files={"extra": files})
    return folder / "store"


def only_manifest(store):
    (path,) = Path(store, "steps/main").rglob("*.bin")
    return path, ManifestName.parse(str(path.relative_to(store)))


def read_manifest(store):
    path, name = only_manifest(store)
    data = path.read_bytes()
    return unseal(data[: name.record_size]), unseal(data[name.record_size :])


def as_format_2(body):
    """An unpacked body, as format 2 had it."""
    rows = {key: value for key, value in in_rows(body).items() if key in ("tensors", "tree", "rng", "config")}
    files = [
        [path, False, [name, *blobs[0]] if blobs else None, spans] for path, *_, name, blobs, spans in body["files"]
    ]
    return rows | {"files": files, "withheld": [0o007] * len(files)}


def replace_manifest(store, record_frame, body_frame, **renamed):
    path, name = only_manifest(store)
    path.unlink()
    name = name._replace(record_size=len(record_frame), size=len(record_frame) + len(body_frame), **renamed)
    target = Path(store, name.with_path().path)
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(record_frame + body_frame)


def read_packs(store):
    """Each pack's name, chunk bytes and index, oldest first."""
    names = sorted(PackName.parse(str(path.relative_to(store))) for path in Path(store, "packs").rglob("*.bin"))
    stored = [(name, Path(store, name.path).read_bytes()) for name in names]
    return [(name, data[: name.index_offset], unseal(data[name.index_offset : -8])) for name, data in stored]


# Newer than any honest pack, so that readers try its chunks first.
FORGED_ID = "f" * 20 + ".0"


def add_pack(store, chunks, index_frame):
    data = chunks + index_frame + len(chunks).to_bytes(8, "little")
    path = Path(store, PackName.make(FORGED_ID, len(chunks), len(data)).path)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)


def use_every_way(path, scratch):
    """Each use may work or raise a `CasckptError`. The honest run has to load exactly, before and after."""

    def resume():
        with Run(path, config={"lr": 0.1}, threads=1, background=False) as run:
            run.resume(rich_state(), allow_changes="*")

    store = Store(path, threads=1)
    uses = [
        *(store.ls, store.show, store.du, store.load, store.verify, resume),
        lambda: repr(store.info("best")),
        lambda: store.load("first", only="typed"),
        lambda: store.diff(1, f"{BYSTANDER}:2"),
        lambda: store.restore(1, Path(scratch, "restored")),
        lambda: store.export(1, Path(scratch, "exported")),
        lambda: store.push(Path(scratch, "pushed"), 1),
        lambda: store.tag(1, "first"),
        lambda: store.gc(Keep(last=1)),
    ]
    assert_exact(store.load(2, run=BYSTANDER), 2)
    for use in uses:
        with warnings.catch_warnings(), suppress(CasckptError):
            warnings.filterwarnings("ignore", _OF_DAMAGE)
            use()
    for step in (1, 2):
        assert_exact(Store(path, threads=1).load(step, run=BYSTANDER), step)


ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 7, 9, 65, 2**21 + 1, 2**31, 2**63 - 1, 2**64 - 1, float("nan"), float("inf")),
    *("", "..", "/etc/x", "a\0", "\x1b[2J", "*", "float64", "uint8", "bool", "bytes", "numpy.scalar", "range"),
    *("OrderedDict", "defaultdict", "deque", "fields", "object", b"", bytes(32), [], [0], [7, 0], [9, 1, 2], {}),
    *([5, b"\x7f" * 4000], [8, "deque", [0], -1], [9, [9, [4]], None], [4, [1], [2]], [6, 0.0, 1.0], [0, 2**62]),
]


def mutated(value, rng):
    """A copy of an unpacked list or map, with one value somewhere in it replaced, dropped or doubled."""
    value = copy.deepcopy(value)
    places, pending = [], [value]
    while pending:
        node = pending.pop()
        keys = list(node) if isinstance(node, dict) else range(len(node))
        # Long lists of numbers, such as a generator's state, would get most of the changes.
        for key in keys[:24]:
            places.append((node, key))
            pending += [node[key]] if isinstance(node[key], list | dict) else []
    (node, key), (other, other_key) = rng.choices(places, k=2)
    how = rng.random()
    if how < 0.1:
        del node[key]
    elif how < 0.2 and isinstance(node, list):
        node.insert(key, node[key])
    elif how < 0.4 and type(node[key]) is int:
        node[key] = abs(node[key] + rng.choice([-1, 1])) % 2**64
    else:
        node[key] = copy.deepcopy(other[other_key] if how < 0.6 else rng.choice(ODD_VALUES))
    return value
