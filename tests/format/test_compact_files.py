"""`precision="compact"` on the files that `torch.save` writes."""

import io
import pickle
import struct
import zipfile
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp

from casckpt import CasckptError, Remote, Run, Store
from tests.format.moments import assert_compact, assert_only_rounded, state_dicts, training
from tests.helpers.commands import failure, invoke, report
from tests.helpers.launching import assert_same

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]


def assert_sound_zip(data):
    """`zipfile` checks the directory's checksums. A reader that streams the archive sees the descriptors' instead."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert archive.testzip() is None
        for member in archive.infolist():
            start = member.header_offset + 30 + sum(struct.unpack_from("<HH", data, member.header_offset + 26))
            at = start + member.file_size + 4 if member.flag_bits & 8 else member.header_offset + 14
            assert data[at : at + 4] == zlib.crc32(archive.read(member)).to_bytes(4, "little")


def repack(path):
    """As a zip tool would, which puts the checksums in the headers."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["zip", "repacked", "legacy"])
def test_an_optimizer_file_comes_back_as_one_that_loads(tmp_path, dtype, form):
    saved, folder, out = state_dicts(training(dtype=dtype)), tmp_path / "checkpoint", tmp_path / "out"
    folder.mkdir()
    for name, part in saved.items():
        torch.save(part, folder / f"{name}.pt", _use_new_zipfile_serialization=form != "legacy")
    if form == "repacked":
        repack(folder / "optimizer.pt")
    info = report("save", tmp_path / "store", folder, "--step", 1, "--precision", "COMPACT")
    invoke("restore", tmp_path / "store", "latest", out)
    assert info["precision"] == {"moments": "compact"}
    assert (out / "model.pt").read_bytes() == (folder / "model.pt").read_bytes()
    assert_only_rounded({name: torch.load(out / f"{name}.pt", weights_only=True) for name in saved}, saved)
    if form != "legacy":
        assert_sound_zip((out / "optimizer.pt").read_bytes())


def test_a_remote_rounds_a_whole_checkpoint_file_with_large_and_strided_moments(tmp_path):
    saved, file, remote = state_dicts(training(width=1100, steps=1)), tmp_path / "ckpt.pt", tmp_path / "remote"
    first = saved["optimizer"]["state"][0]
    first["exp_avg"] = first["exp_avg"].t().contiguous().t()
    torch.save(saved, file)
    with Run(tmp_path / "home", remotes=Remote(remote, precision="compact")) as run:
        run.save(1, {}, files={"ckpt.pt": file})
    for store in ("home", "remote"):
        Store(tmp_path / store).restore(1, tmp_path / f"from {store}")
    assert (tmp_path / "from home/ckpt.pt").read_bytes() == file.read_bytes()
    assert_only_rounded(torch.load(tmp_path / "from remote/ckpt.pt", weights_only=True), saved)
    assert_sound_zip((tmp_path / "from remote/ckpt.pt").read_bytes())
    assert_same(Store(remote).load(), torch.load(tmp_path / "from remote/ckpt.pt", weights_only=True))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_dcp_folder_comes_back_as_one_that_loads(tmp_path):
    saved, loaded = state_dicts(training()), state_dicts(training(steps=1))
    dcp.save(saved, checkpoint_id=tmp_path / "folder")
    Store(tmp_path / "store").save(tmp_path / "folder", 1, precision="compact")
    Store(tmp_path / "store").restore(1, tmp_path / "out")
    dcp.load(loaded, checkpoint_id=tmp_path / "out")
    assert_only_rounded(loaded, saved)
    assert_same(Store(tmp_path / "store").load()["optimizer"]["state"], loaded["optimizer"]["state"])
    for item in pickle.loads((tmp_path / "out/.metadata").read_bytes()).storage_data.values():
        assert_sound_zip((tmp_path / "out" / item.relative_path).read_bytes()[item.offset :][: item.length])


@pytest.mark.parametrize("alias", [lambda moment: moment, lambda moment: moment[3:5]])
def test_in_a_file_a_moment_that_shares_its_memory_with_weights_stays_exact(tmp_path, alias):
    saved = state_dicts(training())
    saved["model"]["alias"] = alias(saved["optimizer"]["state"][0]["exp_avg"])
    torch.save(saved, tmp_path / "ckpt.pt")
    Store(tmp_path / "store").save(tmp_path / "ckpt.pt", 1, precision="compact")
    Store(tmp_path / "store").restore(1, tmp_path / "out")
    loaded = torch.load(tmp_path / "out/ckpt.pt", weights_only=True)
    assert_same(loaded["model"], saved["model"])
    assert_compact(*(tree["optimizer"]["state"][0]["exp_avg_sq"] for tree in (loaded, saved)))


def test_other_precisions_are_refused(tmp_path):
    with pytest.raises(CasckptError, match="only be 'compact'"):
        Store(tmp_path).save(__file__, 1, precision={"optimizer": "bf16"})
    assert "compact" in failure("save", tmp_path, __file__, "--step", 1, "--precision", "bf16", code=2)
