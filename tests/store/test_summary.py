"""Long histories: the summary saves a new process most of its reads, and is never the ground for a delete."""

import shutil
import threading
from contextlib import contextmanager
from unittest import mock

import msgpack
import numpy as np
import pytest

from casckpt import Keep, Run, Store
from casckpt._store.copy.mending import Mender
from tests.helpers import forgery
from tests.helpers.faults import Fault, injected
from tests.helpers.runs import flat, flip_a_bit, size_of, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")

STEPS = 160


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with mock.patch("os.fsync"), Run(folder / "local", threads=1, keep=Keep(last=STEPS - 1, best="loss")) as run:
        for step in range(1, STEPS + 1):
            run.save(step, state_at(step, 500), metrics={"loss": abs(step - 1)})
        run.wait()
        Store(folder / "local").push(folder / "bucket")
    return folder


@pytest.fixture
def bucket(original, tmp_path):
    return shutil.copytree(original / "bucket", tmp_path / "bucket")


@contextmanager
def requests_to(bucket):
    """Has a folder act as a bucket does, and gives the calls to any store."""
    with injected(fault := Fault(), buckets=[bucket]):
        yield fault.calls


def manifests_read(calls):
    return len({call[1] for call in calls if call[0] == "get" and call[1].startswith("steps/main/")})


def go_on(folder, saves, last=STEPS - 1, **options):
    with Run(folder, keep=Keep(last=last, best="loss"), **options) as run:
        start = run.resume(state_at(0, 500))
        for step in range(start + 1, start + saves + 1):
            run.save(step, state_at(step, 500), metrics={"loss": step})
            run.wait()


def test_a_new_process_lists_ranks_and_rotates_without_reading_each_step(tmp_path, bucket):
    with requests_to(bucket) as calls:
        assert [info.metrics["loss"] for info in Store(bucket).ls()] == list(range(STEPS))
        assert manifests_read(calls) < 3
        go_on(tmp_path / "local", 1, remotes=[bucket])
    assert manifests_read(calls) < 20
    assert steps_in(bucket) == [1, *range(3, STEPS + 2)]


def test_a_new_process_does_not_read_each_score_and_tag(tmp_path, bucket):
    store = Store(bucket)
    for step in range(100, 130):
        store.set_metrics(step, {"loss": -step})
    store.tag(7, "good")
    with requests_to(bucket) as calls:
        go_on(tmp_path / "local", 1, remotes=[bucket])
        calls.clear()
        assert [Store(bucket).info(ref).step for ref in ("best", "good")] == [129, 7]
        assert manifests_read(calls) < 5
        calls.clear()
        assert Store(bucket).verify().damaged == ()
        assert sum("-score-" in call[1] for call in calls if call[0] == "get") >= 30


def test_without_a_summary_a_resume_reads_each_record_once(tmp_path, bucket):
    shutil.rmtree(bucket / "summary")
    with requests_to(bucket) as calls, Run(tmp_path / "local", remotes=[bucket]) as run:
        assert run.resume(state_at(0, 500)) == STEPS
        assert STEPS <= sum(call[0] == "get" and call[1].startswith("steps/") for call in calls) < STEPS + 20


def test_a_new_policy_spares_the_steps_of_the_old_without_reading_each(tmp_path, bucket):
    with requests_to(bucket) as calls:
        go_on(tmp_path / "local", 1, last=1, remotes=[bucket])
    assert manifests_read(calls) < 20
    assert steps_in(bucket) == [1, *range(3, STEPS + 2)]


def test_space_comes_back_though_each_process_removes_too_little(tmp_path, original):
    folder = shutil.copytree(original / "local", tmp_path / "store")
    size, packs = size_of(folder / "packs"), []
    for _ in range(6):
        go_on(folder, 1)
        packs.append(size_of(folder / "packs"))
    assert size < max(packs) < 1.03 * size and min(packs) < 1.001 * size
    assert len(list(folder.glob("summary/*"))) == 1
    Store(folder).gc()
    assert size_of(folder / "packs") < 1.001 * size and Store(folder).verify().damaged == ()


def test_a_large_step_is_freed_at_once_beside_a_long_history(tmp_path, original):
    folder = shutil.copytree(original / "local", tmp_path / "store")
    size = size_of(folder)
    with Run(folder, "large", keep=Keep(last=1)) as run:
        for step in (1, 2, 3):
            run.save(step, {"w": np.random.default_rng(step).bytes(100_000)})
            run.wait()
            assert size_of(folder) < size + 150_000


def test_max_size_holds_while_a_long_history_is_not_listed(tmp_path):
    with Run(tmp_path, keep=Keep(max_size=300_000)) as run:
        for step in range(130):
            run.save(step, {"w": np.random.default_rng(step).bytes(2000)})
            run.wait()
            objects = [*tmp_path.glob("packs/*/*"), *tmp_path.glob("steps/main/*/*")]
            assert sum(path.stat().st_size for path in objects) <= 300_000
    assert 64 < len(steps_in(tmp_path)) < 130


def test_the_first_save_of_a_new_run_reads_few_of_the_others_manifests(tmp_path, original):
    folder = shutil.copytree(original / "local", tmp_path / "store")
    # Each manifest that is read is now found to be damaged, which is a warning.
    for path in folder.glob("steps/main/*/*"):
        path.write_bytes(b"")
    with np.testing.assert_no_warnings(), Run(folder, "new", keep=Keep(last=1)) as run:
        run.save(1, state_at(0))


def test_a_push_with_nothing_new_takes_few_requests_however_many_runs(tmp_path):
    local, bucket = tmp_path / "local", tmp_path / "bucket"
    for number in range(16):
        with Run(local, f"run {number}", threads=1) as run:
            run.save(1, state_at(number, 100))
    Store(local).push(bucket)
    with requests_to(bucket) as calls:
        assert Store(local).push(bucket).steps == ()
        assert sum(call[0] == "get" and call[1].startswith("packs/") for call in calls) < 8
        min(bucket.glob("packs/*/*"), key=lambda path: path.name).unlink()
        assert len(Store(local).push(bucket).steps) == 1
    assert Store(bucket).verify().damaged == ()


def forged(summary, change):
    object_id, records, packs = forgery.unseal(summary)
    records = {path: msgpack.packb(change(msgpack.unpackb(record))) for path, record in records.items()}
    return forgery.seal(b"s", msgpack.packb([object_id, records, packs]))


def with_another_best(summary):
    return forged(summary, lambda record: record | {"metrics": {"loss": abs(record["step"] - 50)}})


@pytest.mark.parametrize(
    "spoil",
    [
        with_another_best,
        lambda summary: forged(summary, lambda record: record | {"packs": [], "added_size": 10**15}),
        lambda summary: forged(summary, lambda record: [record]),
        lambda summary: summary[:-1],
    ],
    ids=["another best", "no packs", "malformed", "cut short"],
)
def test_a_false_summary_costs_no_step(bucket, spoil):
    (summary,) = bucket.glob("summary/*")
    summary.write_bytes(spoil(summary.read_bytes()))
    with requests_to(bucket):
        Store(bucket).gc(Keep(last=STEPS - 10, best="loss"))
        assert steps_in(bucket) == [1, *range(11, STEPS + 1)]
        for step in (1, 11, 50, STEPS):
            assert flat(Store(bucket).load(step)) == flat(state_at(step, 500))
        assert Store(bucket).info("best").step == 1


@pytest.mark.parametrize("command", ["rm", "rewind"])
def test_a_false_summary_does_not_choose_the_step_that_a_command_changes(bucket, command):
    (summary,) = bucket.glob("summary/*")
    summary.write_bytes(with_another_best(summary.read_bytes()))
    with requests_to(bucket):
        store = Store(bucket)
        assert store.info("best").step == 50
        changed = store.rm("best").removed[0] if command == "rm" else store.rewind("best")
    assert changed.step == 1


def test_a_tag_does_not_read_again_what_the_summary_has_supplied(bucket):
    with requests_to(bucket) as calls:
        store = Store(bucket)
        assert len(store.ls()) == STEPS
        calls.clear()
        store.tag(5, "good")
    assert 0 < sum(call[0] == "get" for call in calls) < 10


@pytest.fixture
def false_score(bucket):
    """Step 1 has the score -1, which the summary gives as 1000."""
    with requests_to(bucket):
        Store(bucket).set_metrics(1, {"loss": -1})
        Store(bucket).gc()
    (summary,) = bucket.glob("summary/*")
    object_id, records, packs = forgery.unseal(summary.read_bytes())
    (score,) = (path for path in records if "-score-" in path)
    records[score] = forgery.seal(b"c", msgpack.packb([forgery.unseal(records[score])[0], {"loss": 1000}]))
    summary.write_bytes(forgery.seal(b"s", msgpack.packb([object_id, records, packs])))


def test_a_false_score_is_not_copied_out_of_a_summary(tmp_path, bucket, false_score):
    with requests_to(bucket):
        Store(tmp_path / "local").pull(bucket, 1)
        Store(bucket).rename("main", "new")
    assert Store(tmp_path / "local").info(1).metrics == Store(bucket).info(1).metrics == {"loss": -1}


def test_a_mark_is_not_dropped_for_one_that_only_the_summary_still_has(bucket):
    Store(bucket).tag(7, "good")
    (first,) = bucket.rglob("*.tag")
    saved = first.read_bytes()
    with requests_to(bucket):
        Store(bucket).tag(7, "good")
        Store(bucket).gc()
    (second,) = bucket.rglob("*.tag")
    first.write_bytes(saved)  # As if its delete had failed.
    flip_a_bit(second)
    with requests_to(bucket):
        Store(bucket).gc()
    assert first != second and first.exists()


def test_a_score_that_is_set_between_a_save_and_its_rotation_counts(tmp_path, original, monkeypatch, clock):
    folder = shutil.copytree(original / "local", tmp_path / "store")
    with Run(folder, keep=Keep(last=STEPS - 1, best="loss"), background=False) as run:
        run.resume(state_at(0, 500))
        clock.set_speed(0)
        monkeypatch.setattr(Mender, "mend", lambda *_, **__: Store(folder).set_metrics(2, {"loss": -1}))
        run.save(STEPS + 1, state_at(0, 500), metrics={"loss": 1})
        monkeypatch.undo()
    assert Store(folder).info("best").step == 2


def test_without_a_summary_a_follower_reads_the_records_in_parallel(bucket):
    shutil.rmtree(bucket / "summary")
    readers = set()

    def note_reader(method, args):
        if method == "get":
            readers.add(threading.get_ident())
        return True

    with injected(Fault(counts=note_reader), buckets=[bucket]):
        assert [info.step for info in Store(bucket, threads=4).follow(timeout=0)] == [STEPS]
    assert len(readers) > 1
