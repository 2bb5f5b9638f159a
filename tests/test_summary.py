"""Long histories: the summary saves a new process most of its reads, and is never the ground for a delete."""

import shutil

import msgpack
import numpy as np
import pytest

from casckpt import Keep, Run, Store
from tests import forgery
from tests.runs import flat, size_of, state_at, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")

STEPS = 200
MANIFESTS = r"GET .*steps/main/.*\.bin"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with Run(folder, keep=Keep(last=STEPS, best="loss")) as run:
        for step in range(1, STEPS + 1):
            run.save(step, state_at(step, 500), metrics={"loss": abs(step - 1)})
    return folder


@pytest.fixture
def url(original, s3_proxy):
    Store(original).push(url := s3_proxy.new_url())
    s3_proxy.reset_counts()
    return url


def go_on(folder, saves, last=STEPS - 1, **options):
    with Run(folder, keep=Keep(last=last, best="loss"), **options) as run:
        start = run.resume(state_at(0, 500))
        for step in range(start + 1, start + saves + 1):
            run.save(step, state_at(step, 500), metrics={"loss": step})
            run.wait()


def test_a_new_process_lists_ranks_and_rotates_without_reading_each_step(tmp_path, s3_proxy, url):
    assert [info.metrics["loss"] for info in Store(url).ls()] == list(range(STEPS))
    assert s3_proxy.count(MANIFESTS) < 3
    go_on(tmp_path, 1, remotes=[url])
    assert s3_proxy.count(MANIFESTS) < 30 and s3_proxy.count() < 150
    assert steps_in(url) == [1, *range(3, STEPS + 2)]


def test_space_comes_back_though_each_process_removes_too_little(tmp_path, original):
    folder = shutil.copytree(original, tmp_path / "store")
    size, packs = size_of(folder / "packs"), []
    for _ in range(9):
        go_on(folder, 1)
        packs.append(size_of(folder / "packs"))
    assert size < max(packs) < 1.025 * size and min(packs) < 1.001 * size
    assert len(list(folder.glob("summary/*"))) == 1
    Store(folder).gc()
    assert size_of(folder / "packs") < 1.001 * size and Store(folder).verify().damaged == ()


def test_a_large_step_is_freed_at_once_beside_a_long_history(tmp_path, original):
    folder = shutil.copytree(original, tmp_path / "store")
    size = size_of(folder)
    with Run(folder, "large", keep=Keep(last=1)) as run:
        for step in (1, 2, 3):
            run.save(step, {"w": np.random.default_rng(step).bytes(100_000)})
            run.wait()
            assert size_of(folder) < size + 150_000


def test_the_first_save_of_a_new_run_reads_few_of_the_others_manifests(tmp_path, original):
    folder = shutil.copytree(original, tmp_path / "store")
    # Each manifest that is read is now found to be damaged, which is a warning.
    for path in folder.glob("steps/main/*/*"):
        path.write_bytes(b"")
    with np.testing.assert_no_warnings(), Run(folder, "new", keep=Keep(last=1)) as run:
        run.save(1, state_at(0))


def test_a_push_with_nothing_new_takes_few_requests_however_many_runs(tmp_path, s3_proxy):
    for number in range(70):
        with Run(tmp_path, f"run {number}") as run:
            run.save(1, state_at(number, 100))
    Store(tmp_path).push(url := s3_proxy.new_url())
    s3_proxy.reset_counts()
    assert Store(tmp_path).push(url).steps == () and s3_proxy.count() < 25
    client, prefix = s3_proxy.upstream.client(), url.split("/", 3)[3]
    bucket = url.split("/")[2]
    oldest = min(
        client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/packs/")["Contents"], key=lambda o: o["Key"][-40:]
    )
    client.delete_object(Bucket=bucket, Key=oldest["Key"])
    assert len(Store(tmp_path).push(url).steps) == 1 and Store(url).verify().damaged == ()


def forged(summary, change):
    object_id, records, packs = forgery.unseal(summary)
    records = {path: msgpack.packb(change(msgpack.unpackb(record))) for path, record in records.items()}
    return forgery.seal(b"s", msgpack.packb([object_id, records, packs]))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda summary: forged(summary, lambda record: record | {"metrics": {"loss": abs(record["step"] - 50)}}),
        lambda summary: forged(summary, lambda record: record | {"packs": [], "added_size": 10**15}),
        lambda summary: forged(summary, lambda record: [record]),
        lambda summary: summary[:-1],
    ],
    ids=["another best", "no packs", "malformed", "cut short"],
)
def test_a_false_summary_costs_no_step(tmp_path, s3_proxy, url, spoil):
    client, (_, _, bucket, prefix) = s3_proxy.upstream.client(), url.split("/", 3)
    ((key,),) = [
        [item["Key"] for item in client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/summary/")["Contents"]]
    ]
    client.put_object(Bucket=bucket, Key=key, Body=spoil(client.get_object(Bucket=bucket, Key=key)["Body"].read()))
    Store(url).gc(Keep(last=STEPS - 10, best="loss"))
    assert steps_in(url) == [1, *range(11, STEPS + 1)]
    for step in (1, 11, 50, STEPS):
        assert flat(Store(url).load(step)) == flat(state_at(step, 500))
    assert Store(url).info("best").step == 1
