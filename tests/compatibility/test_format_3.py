"""The stores in data/format-3 have to open in every release. When a test here fails, the code is what must change."""

import shutil
import stat
from pathlib import Path

import pytest

from casckpt import CasckptError, Keep, Run, Store
from tests.compatibility.test_format_2 import SCORED, exact
from tests.data import format_2_values as shared
from tests.data import format_3_values as values
from tests.helpers.launching import launch
from tests.helpers.runs import steps_in
from tests.helpers.second_reader import SecondReader
from tests.helpers.second_reader_tables import joined_tables

ORIGINAL = Path(__file__).parents[1] / "data" / "format-3"
RUNS = ["compact", "doomed", "files", "flawed", "logged", "main", "renamed", "scored"]
TAGS = {"first": 2, "moved": 6}

pytestmark = pytest.mark.usefixtures("without_syncing")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ORIGINAL / "store", tmp_path / "store")


def assert_sharded_step(store, step):
    expected = {"weight": shared.sharded(step), "replica": values.replica(step), "position": [[0, step], [1, step]]}
    assert exact(store.load(step)) == exact(expected)


def test_it_has_every_frame_that_format_3_added():
    files = [path for path in ORIGINAL.rglob("*") if path.is_file()]
    assert {path.name for path in files if path.parent.name == "format"} == {"casckpt-3"}
    assert not {"writers", "remotes"} & {part for path in files for part in path.relative_to(ORIGINAL).parts}
    data = b"".join(path.read_bytes() for path in files)
    assert all(b"CASCKPT" + bytes([letter]) in data for letter in b"IBRdgl")
    assert not any(b"CASCKPT" + bytes([letter]) in data for letter in b"iMm")
    assert {stored[0] for stored, _, _ in SecondReader(ORIGINAL / "store").chunks.values()} == set(range(6))
    plain, image = (manifest.body["files"] for manifest in SecondReader(ORIGINAL / "store").manifests("files"))
    assert max(len(rest) for *_, rest, _ in plain) > 1 and {link for _, _, _, link, *_ in image} == {None, "run.sh"}


def test_it_verifies_and_loads_exactly(folder, each_version):
    store = Store(folder)
    assert (store.verify().damaged, store.runs()) == ((), RUNS)
    for step in shared.CHAIN_STEPS:
        assert exact(store.load(step)) == exact(shared.chains(step))
    assert exact(store.load(run="compact")) == exact({"optimizer": shared.adam(1)})
    assert exact(store.load(3, run="flawed")) == exact(shared.flawed(3))
    assert [bool(info.suspect) for info in store.ls(run="flawed")] == [False, False, True, True]
    assert {info.step: info.metrics for info in store.ls(run="scored")} == SCORED
    assert {tag: info.step for info in store.ls(run="logged") for tag in info.tags} == TAGS


def test_its_renamed_fork_has_its_origin_and_keeps_its_old_name_from_use(folder):
    assert [(row.step, row.origin) for row in Store(folder).history("renamed")] == [(3, "logged:2")]
    with pytest.raises(CasckptError, match="renamed"), Run(folder, "first name") as run:
        run.resume({"step": 0})


def test_its_files(folder, tmp_path):
    for step in 1, 2:
        Store(folder).restore(step, out := tmp_path / str(step), run="files")
        assert (out / "empty").is_dir()
        for name, mode in values.MODES.items():
            assert (out / name).read_bytes() == values.file_bytes(name)
            status = (out / name).stat()
            assert status.st_mode & stat.S_IRWXU == mode & stat.S_IRWXU and not stat.S_IMODE(status.st_mode) & ~mode
            assert (status.st_mtime_ns == values.MTIME) == (step == 2)
    assert (tmp_path / "2" / "link").readlink() == Path("run.sh")


def test_its_runs_go_on_and_its_collection_is_finished(folder, tmp_path):
    packs = set(folder.glob("packs/*/*"))
    state = shared.chains(0)
    with Run(folder) as run:
        assert run.resume(state) == 6 and exact(state) == exact(shared.chains(6))
        state["sparse"]["float32"].view("u4")[::50] += 1
        run.save(7, state)
    with Run(folder, "logged", keep=Keep(last=2)) as run:
        assert run.resume({"step": 0}) == 7
        run.save(8, {"step": 8}, metrics={"loss": 1 / 8})
        run.save(9, {"step": 9}, metrics={"loss": 1 / 9})
    store = Store(folder)
    store.gc()
    assert not list(folder.glob("doomed/*")) and len(packs - set(folder.glob("packs/*/*"))) >= 8
    for run in "main", "logged", "doomed":
        store.push(tmp_path / "copy", *steps_in(folder, run), run=run)
    for place in folder, tmp_path / "copy":
        assert Store(place).verify().damaged == () and steps_in(place, "logged") == [2, 6, 8, 9]
        assert exact([Store(place).load(), Store(place).load(run="doomed")]) == exact([state, values.doomed(9)])
        assert [row["step"] for row in SecondReader(place).log("logged")] == [*range(1, 10)]


def test_its_tables_load_and_are_collected(tmp_path):
    store = Store(shutil.copytree(ORIGINAL / "tables", tmp_path / "store"))
    assert_sharded_step(store, 1)
    store.rm(1)
    store.gc()
    store.push(tmp_path / "copy")
    for each in store, Store(tmp_path / "copy"):
        assert_sharded_step(each, 2)
        assert each.verify().damaged == ()


def resume_on_a_node(rank, folder):
    for name in "parts", "parts-with-tables":
        state = values.on_a_rank(rank, 0)
        with Run(folder / name / f"node{rank}", remotes=folder / name / "remote", keep=Keep(last=2)) as run:
            assert run.resume(state) == 2
            assert exact(state["weight"]) == exact(values.on_a_rank(rank, 2)["weight"])
            assert state["position"].value == [rank, 2]
            run.save(3, values.on_a_rank(rank, 3))


def test_its_steps_in_parts_are_pushed_and_resumed(tmp_path):
    folders = [shutil.copytree(ORIGINAL / name, tmp_path / name) for name in ("parts", "parts-with-tables")]
    for folder in folders:
        assert [Store(node).verify().damaged for node in folder.iterdir()] == [(), ()]
        with pytest.raises(CasckptError, match="spread over several nodes"):
            Store(folder / "node0").load()
    launch(2, resume_on_a_node, tmp_path)
    for folder in folders:
        assert steps_in(folder / "remote") == [2, 3]
        for step in 2, 3:
            assert_sharded_step(Store(folder / "remote"), step)


def test_the_documented_format_is_enough_to_read_it():
    reader = SecondReader(ORIGINAL / "store")
    for record, body in reader.manifests("main"):
        assert exact(reader.tree(body), bare=True) == exact(shared.chains(record["step"]), bare=True)
    assert reader.tags("logged") == TAGS and (reader.best("flawed"), reader.best("scored")) == (2, 1)
    logged = {row["step"]: row["metrics"] for row in reader.log("logged")}
    assert logged == {step: {"loss": 1 / step} for step in values.LOGGED_STEPS}
    files = {name: values.file_bytes(name) for name in values.MODES} | {"empty": None, "link": "run.sh"}
    assert reader.files(reader.manifests("files")[1].body) == files

    parts = SecondReader(ORIGINAL / "parts" / "node0", ORIGINAL / "parts" / "node1")
    for step, (record, body) in zip((1, 2), parts.manifests("main"), strict=True):
        assert record["in_parts"] and exact(parts.tree(body)["weight"]) == exact(shared.sharded(step).numpy())


@pytest.mark.parametrize("stores", [["tables"], ["parts-with-tables/node0", "parts-with-tables/node1"]])
def test_the_documented_format_is_enough_to_read_its_roots(stores):
    folders = [ORIGINAL / store for store in stores]
    reader, by_node = SecondReader(*folders), [SecondReader(folder).manifests("main") for folder in folders]
    for step, *manifests in zip((1, 2), *by_node, strict=True):
        state = reader.tree(joined_tables(reader, *(root for _, root in manifests)))
        expected = {"weight": shared.sharded(step), "replica": values.replica(step), "position": [[0, step], [1, step]]}
        assert exact(state, bare=True) == exact(expected, bare=True)
