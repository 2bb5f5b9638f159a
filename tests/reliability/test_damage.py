"""Each kind of stored object, harmed in each way: it is found, never loads wrong, and can be mended."""

import os
import shutil
from contextlib import nullcontext, suppress

import pytest

from casckpt import CasckptError, CasckptWarning, DamagedError, Keep, Run, Store
from casckpt._format.names import ManifestName
from casckpt._store.repo.chunks import chunk_id
from tests.helpers.faults import Fault, injected
from tests.helpers.forgery import read_packs
from tests.helpers.runs import flat
from tests.helpers.stores import assert_collects_debris, assert_exact, save_steps, sizes_in, sound_steps, state_of

pytestmark = pytest.mark.usefixtures("without_syncing")

STEPS = [1, 2, 3]
# The first pack holds all of step 1: the frozen tensor, and the base of the later steps' weights.
_SHARED = {"frozen", "weights", "chained"}
FIRST_PACK = {1: _SHARED | {"fresh"}, 2: _SHARED, 3: _SHARED}
SECOND_DELTAS = {2: {"weights", "chained"}, 3: {"chained"}}
CASES = {
    ("standalone", "flip"): {2: {"fresh"}},
    ("shared", "flip"): {step: {"frozen"} for step in STEPS},
    ("base", "flip"): {step: {"weights"} for step in STEPS},
    ("delta", "flip"): {2: {"weights"}},
    ("index", "flip"): FIRST_PACK,
    ("index", "truncate"): FIRST_PACK,
    **{("standalone", harm): {2: {"fresh"}} for harm in ("truncate", "empty", "delete")},
    **{("base", harm): FIRST_PACK for harm in ("truncate", "empty", "delete")},
    ("link", "flip"): {2: {"chained"}, 3: {"chained"}},
    **{("delta", harm): SECOND_DELTAS for harm in ("truncate", "empty", "delete")},
    **{(kind, harm): {2: set()} for kind in ("record", "body") for harm in ("flip", "truncate")},
    ("record", "empty"): {2: set()},
}
FLIPS = [case for case in CASES if case[1] == "flip"]
EACH_ONCE = [*FLIPS, ("standalone", "truncate"), ("base", "delete"), ("delta", "empty"), ("record", "empty")]
"""Each kind of object and each harm, but not every pair."""


def with_process(new, same):
    """The cases that a new process meets, and those met by one that knew the store before it was harmed."""
    cases = [(*case, "new") for case in new] + [(*case, "same") for case in same]
    return pytest.mark.parametrize(("kind", "how", "process"), cases)


def place_of(store, kind, step=2):
    """The file that holds this kind of object, and a byte in the middle of it."""
    if kind in ("record", "body"):
        (name,) = (name for path in sizes_in(store) if (name := ManifestName.parse(path)) and name.step == step)
        return store / name.path, name.record_size // 2 if kind == "record" else (name.record_size + name.size) // 2
    if kind == "index":
        pack = read_packs(store)[0][0]
        return store / pack.path, (pack.index_offset + pack.size) // 2
    step, tensor = {"standalone": (step, "fresh"), "shared": (1, "frozen"), "base": (1, "weights")}.get(
        kind, (step, "chained" if kind == "link" else "weights")
    )
    for pack, _, (_, rows) in read_packs(store):
        offset = 0
        for chunk, _, length, _, *delta in rows:
            if chunk == chunk_id(state_of(step)[tensor].tobytes()):
                assert bool(delta) == (kind in ("delta", "link"))
                return store / pack.path, offset + length // 2
            offset += length
    raise AssertionError(f"no {kind} is stored")


def harm(path, at, how):
    if how == "flip":
        data = bytearray(path.read_bytes() or b"\0")
        data[at] ^= 0x10
        path.write_bytes(data)
    elif how == "delete":
        path.unlink()
    else:
        os.truncate(path, at if how == "truncate" else 0)


def report(damages):
    return {damage.step: set(damage.tensors) - {"the random number generators"} for damage in damages}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_steps(folder, STEPS)
    return folder


@pytest.fixture
def remote(original, tmp_path):
    return shutil.copytree(original, tmp_path / "remote")


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "store")


@with_process(new=CASES, same=EACH_ONCE)
def test_damage_is_named_never_loads_wrong_and_is_mended_from_a_remote(path, remote, kind, how, process):
    veteran = Store(path)
    if process == "same":
        assert veteran.verify().damaged == () and veteran.du()
    harm(*place_of(path, kind), how)
    expected = CASES[kind, how]

    def store():
        return veteran if process == "same" else Store(path)

    assert report(store().verify().damaged) == expected
    for step in STEPS:
        state = state_of(step)
        lost = (expected[step] or set(state)) if step in expected else set()
        for name in sorted(lost):
            with pytest.raises(DamagedError, match=f"step {step} "):
                store().load(step, only=name)
        if intact := {name: array for name, array in state.items() if name not in lost}:
            assert flat(store().load(step, only=list(intact))) == flat(intact)
    mended = store().verify(repair_from=remote)
    assert (mended.damaged, report(mended.repaired)) == ((), expected)
    assert_exact(store().load(2), 2)
    assert assert_collects_debris(path) == STEPS


@pytest.mark.parametrize(("kind", "how"), CASES)
def test_collection_destroys_nothing_that_putting_the_file_back_would_need(path, kind, how):
    file, at = place_of(path, kind)
    intact = file.read_bytes()
    harm(file, at, how)
    store = Store(path)
    store.verify()
    for collector in (store, Store(path)):
        if kind in ("record", "body"):
            with pytest.raises(DamagedError, match="step 2 "):
                collector.gc()
        else:
            collector.gc()
    assert file.exists() == (how != "delete")
    file.write_bytes(intact)
    assert store.verify().damaged == ()
    assert sound_steps(path) == STEPS


@with_process(new=EACH_ONCE, same=EACH_ONCE[::2])
@pytest.mark.filterwarnings("ignore:old steps could not be rotated", "ignore:some stored bytes", "ignore:no space was")
def test_saving_the_same_values_again_mends_the_chunks(tmp_path, kind, how, process):
    run = Run(tmp_path, background=False)
    for step in STEPS:
        run.save(step, state_of(step))
    if process == "new":
        run.close()
    harm(*place_of(tmp_path, kind), how)
    if process == "same":
        assert Store(tmp_path).verify().damaged
    else:
        run = Run(tmp_path, background=False)
    for step in STEPS:
        run.save(10 + step, state_of(step))
    is_known_to_be_lost = process == "same" and kind in ("record", "body")
    with pytest.raises(DamagedError, match="step 2 of run") if is_known_to_be_lost else nullcontext():
        run.close()
    store = Store(tmp_path)
    for step in STEPS:
        assert_exact(store.load(10 + step), step)
    assert report(store.verify().damaged) == ({2: set()} if kind in ("record", "body") else {})


@pytest.mark.filterwarnings("ignore:some stored bytes")
def test_after_one_failed_load_a_process_trusts_none_of_its_chunks(tmp_path):
    with Run(tmp_path, background=False) as run:
        run.save(1, state_of(1))
        for place in [place_of(tmp_path, kind, 1) for kind in ("shared", "base", "standalone")]:
            harm(*place, "flip")
        with pytest.raises(DamagedError):
            run.load(only="frozen")
        run.save(65, state_of(65))
    assert_exact(Store(tmp_path).load(65), 65)


@pytest.mark.parametrize(("kind", "how"), EACH_ONCE)
def test_resume_mends_the_latest_step_from_a_remote(path, remote, kind, how):
    harm(*place_of(path, kind, step=3), how)
    state = state_of(0)
    with Run(path, remotes=[remote]) as run:
        assert run.resume(state) == 3
    assert_exact(state, 3)
    assert_exact(Store(path).load(3), 3)


@pytest.mark.parametrize("kind", ["standalone", "delta", "record", "body"])
def test_without_a_remote_resume_warns_and_takes_the_newest_intact_step(path, kind):
    harm(*place_of(path, kind, step=3), "flip")
    state = state_of(0)
    with Run(path) as run, pytest.warns(CasckptWarning, match="OLDER STEP 2"):
        assert run.resume(state) == 2
    assert_exact(state, 2)


def test_with_no_step_intact_resume_raises_and_changes_nothing(path):
    harm(*place_of(path, "shared"), "flip")
    state = state_of(0)
    with Run(path) as run, pytest.raises(DamagedError, match=r"no step .* is intact"):
        run.resume(state)
    assert_exact(state, 0)


@pytest.mark.parametrize("kind", ["standalone", "delta", "record", "body"])
@pytest.mark.filterwarnings("ignore:some stored bytes")
def test_a_damaged_step_does_not_push_the_last_intact_one_out(path, kind):
    harm(*place_of(path, kind, step=3), "flip")
    with suppress(DamagedError):
        Store(path).gc(Keep(last=1))
    assert_exact(Store(path).load(2), 2)


@pytest.mark.parametrize("kind", ["base", "delta", "index", "body"])
def test_damage_is_not_copied(path, tmp_path, kind):
    harm(*place_of(path, kind), "flip")
    with pytest.raises(DamagedError):
        Store(path).push(tmp_path / "copy", 2)
    assert sound_steps(tmp_path / "copy") == []


@pytest.mark.parametrize(
    ("kind", "way"), [("standalone", "push"), ("standalone", "pull"), ("record", "pull"), ("body", "push")]
)
def test_damaged_steps_hold_up_no_later_ones_and_then_fail_the_copy(tmp_path, kind, way):
    save_steps(source := tmp_path / "source", range(1, 11))
    for step in (4, 5):
        harm(*place_of(source, kind, step), "flip")
    with pytest.raises(DamagedError, match=r"2 of the steps .*step 4 .*step 5 "):
        if way == "push":
            Store(source).push(tmp_path / "copy")
        else:
            Store(tmp_path / "copy").pull(source)
    assert sound_steps(tmp_path / "copy") == [1, 2, 3, 6, 7, 8, 9, 10]


def test_a_base_is_mended_from_a_remote_that_never_had_the_later_steps(path, tmp_path):
    Store(path).push(tmp_path / "early", 1)
    harm(*place_of(path, "base"), "flip")
    assert Store(path).verify(repair_from=tmp_path / "early").damaged == ()
    assert sound_steps(path) == STEPS


@pytest.mark.parametrize("kind", ["delta", "body"])
def test_a_remote_with_the_same_damage_mends_nothing_and_holds_up_no_other_repair(path, remote, kind):
    for store in (path, remote):
        harm(*place_of(store, kind), "flip")
    harm(*place_of(path, "standalone", step=3), "flip")
    result = Store(path).verify(repair_from=remote)
    assert (list(report(result.damaged)), list(report(result.repaired))) == ([2], [3])


@pytest.mark.parametrize("kind", ["base", "delta", "index", "record", "body"])
def test_a_bucket_is_mended_from_the_local_store(path, tmp_path, kind):
    bucket = shutil.copytree(path, tmp_path / "bucket")
    harm(*place_of(bucket, kind), "flip")
    with injected(Fault(), buckets=[bucket]):
        assert report(Store(bucket).verify(repair_from=path).repaired) == CASES[kind, "flip"]
    assert sound_steps(bucket) == STEPS


@pytest.mark.parametrize("kind", ["record", "body"])
def test_removing_a_step_whose_manifest_is_damaged_lets_collection_go_on(path, kind):
    harm(*place_of(path, kind), "flip")
    assert Store(path).rm(2).freed_size > state_of(2)["fresh"].nbytes
    assert assert_collects_debris(path) == [1, 3]


def test_a_deleted_manifest_looks_like_a_removed_step_and_a_pull_brings_it_back(path, remote):
    harm(*place_of(path, "record"), "delete")
    assert sound_steps(path) == [1, 3]
    Store(path).pull(remote)
    assert sound_steps(path) == STEPS


def test_a_run_that_lost_every_manifest_does_not_pass_for_empty(path, remote):
    shutil.rmtree(path / "steps/main/0")
    assert report(Store(path).verify().damaged) == {None: set()}
    with Run(path) as run, pytest.raises(CasckptError, match="has had steps"):
        run.resume(state_of(0))
    assert Store(path).verify(repair_from=remote).damaged == ()
    assert sound_steps(path) == STEPS


@pytest.mark.parametrize(
    ("pattern", "how"),
    [
        *((empty, how) for empty in ("steps/main/header", "format/casckpt-3") for how in ("flip", "delete")),
        *(("remotes/*.note", how) for how in ("flip", "truncate", "empty", "delete")),
    ],
)
def test_no_step_depends_on_a_header_the_format_object_or_a_note(path, remote, pattern, how):
    Store(path).push(remote)
    (file,) = path.glob(pattern)
    harm(file, file.stat().st_size // 2, how)
    assert assert_collects_debris(path) == STEPS
    with Run(path, remotes=[remote]) as run:
        run.save(run.resume(state_of(0)) + 1, state_of(4))
    assert file.exists()
    assert sound_steps(path) == [*STEPS, 4]
    assert Store(path).info().remotes == (str(remote),)


def test_verify_finds_a_damaged_tag_and_mends_it_from_a_copy(tmp_path):
    save_steps(tmp_path / "store", [1, 2])
    store = Store(tmp_path / "store")
    store.tag(1, "good")
    store.push(tmp_path / "copy")
    next((tmp_path / "store").rglob("*.tag")).write_bytes(b"rot")
    assert [damage.step for damage in store.verify().damaged] == [1]
    assert store.verify(repair_from=tmp_path / "copy").damaged == () and store.info("good").step == 1
