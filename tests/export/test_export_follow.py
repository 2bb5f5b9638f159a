"""`export --follow`, which keeps a folder at the newest healthy step, and `Store.fetch`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from casckpt import CasckptError, NotFoundError, Remote, Run, Store
from tests.helpers.commands import failure
from tests.helpers.following import PLAIN, blank, train, weights_at
from tests.helpers.runs import flat

pytestmark = pytest.mark.usefixtures("without_syncing")


class Stop(BaseException):
    """Ends a follower as a kill would."""


def follow(store, out, monkeypatch, after_each, **options):
    """Follows in this thread, and calls `after_each` in place of the command, until that returns False."""

    def run(command):
        if not after_each(int(command[-2])):
            raise Stop

    monkeypatch.setattr("casckpt._store.history.exporting._run", run)
    with pytest.raises(Stop):
        store.export("latest", out, only="model", follow=["unused"], **options)


def served(out):
    """What a reader finds there."""
    names = [name for name in os.listdir(out) if (out / name).is_file()]
    return {name: flat(load_file(out / name)) if "safetensors" in name else (out / name).read_text() for name in names}


def test_it_fetches_only_deltas_skips_suspect_steps_and_outlasts_an_outage(tmp_path, s3_proxy, monkeypatch):
    def make(step):
        state = weights_at(step)
        state["model"]["a"][:1] = np.nan if step == 3 else state["model"]["a"][:1]
        return state

    url, out, seen = s3_proxy.new_url(), tmp_path / "out", {}
    trainer, store = train(tmp_path / "run", [1, 2, 3, 4], make, remotes=[url]), Store(url)
    next(trainer)

    def after_each(step):
        seen[step] = store._repo.received / PLAIN
        assert served(out) == {"model.safetensors": flat(weights_at(step)["model"])}
        if step == 2:
            with pytest.warns(UserWarning, match="suspect|NaN"):
                list(trainer)
            s3_proxy.fail(503, match="GET .*/packs/")
        return step == 2 or next(trainer, None)

    def recover(message):
        assert served(out) == {"model.safetensors": flat(weights_at(2)["model"])}
        seen["outage"] = s3_proxy.recover()

    monkeypatch.setattr("casckpt._store.history.exporting.warn", recover)
    monkeypatch.setattr("casckpt._backends.retry.pause", lambda seconds: None)
    follow(store, out, monkeypatch, after_each, max_shard_size="1 kB")
    assert list(seen) == [1, 2, "outage", 4] and seen[2] - seen[1] < 0.05 and seen[4] - seen[2] < 0.1
    assert len(list(out.glob(".casckpt/step-*"))) == 2


def test_a_kill_at_any_change_leaves_one_whole_step(tmp_path, monkeypatch):
    def files_at(step):
        return {"config.json": f"[{step}]", f"tokenizer-{step}.json": "{}"}

    def whole(step):
        return files_at(step) | {"model.safetensors": flat(weights_at(step)["model"])}

    for step in (1, 2):
        (folder := tmp_path / f"files-{step}").mkdir()
        for name, text in files_at(step).items():
            (folder / name).write_text(text)
        with Run(tmp_path / f"store-{step}") as run:
            run.save(step, weights_at(step), files={"files": folder})
    left, found = 0, []

    def dying(change):
        def changed(*args, **options):
            nonlocal left
            if (left := left - 1) < 0:  # And so at every later one, which a dead process would not make either.
                raise Stop
            return change(*args, **options)

        return changed

    while left <= 0:
        out, left = tmp_path / f"out-{len(found)}", len(found)
        follow(Store(tmp_path / "store-1"), out, monkeypatch, lambda step: False)
        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "symlink", "unlink", "rmdir", "mkdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            follow(Store(tmp_path / "store-2"), out, monkeypatch, lambda step: False)
        found.append([whole(1), whole(2)].index(served(out)))
        follow(Store(tmp_path / "store-2"), out, monkeypatch, lambda step: False)
        assert served(out) == whole(2) and set(os.listdir(out)) == {".casckpt", *whole(2)}
        assert not list(out.glob(".casckpt/*.tmp"))
    assert found == sorted(found) and set(found) == {0, 1}


def test_the_command_gets_its_arguments_with_no_shell_and_its_failure_is_the_exit_code(tmp_path):
    list(train(tmp_path / "store", [7]))
    out, script = tmp_path / "é $(touch x); y", "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(9)"
    command = ["export", "store", "latest", out, "--follow", "--", sys.executable, "-c", script, "--flag", "$HOME"]
    done = subprocess.run([sys.executable, "-m", "casckpt", *command], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout) == ["--flag", "$HOME", "7", str(out)]
    assert done.returncode == 1 and "has step 7" in done.stderr and "exited with 9" in done.stderr
    assert not (tmp_path / "x").exists() and list(served(out)) == ["model.safetensors"]


def test_what_is_refused(tmp_path, monkeypatch):
    list(train(store := tmp_path / "store", [1]))
    out = tmp_path / "out"
    for arguments, said in [
        ([1, out, "--follow"], "write latest"),
        (["latest", "s3://bucket/out", "--follow"], "Publish"),
        (["latest", out, "--follow", "--average", 1], "cannot average"),
        (["latest", out, "stray"], "needs --follow"),
    ]:
        assert said in failure("export", store, *arguments, code=2)
    with pytest.raises(ValueError, match="as a list"):
        Store(store).export("latest", out, follow="reload.sh now")
    Store(store).export(1, out)
    Path(out, "README.md").write_text("mine")
    assert "--overwrite" in failure("export", store, "latest", out, "--follow", code=2)

    def second_follower(step):
        assert "another export" in failure("export", store, "latest", out, "--follow", code=2)

    follow(Store(store), out, monkeypatch, second_follower, overwrite=True)
    assert served(out) == {"README.md": "mine", "model.safetensors": flat(weights_at(1)["model"])}


def test_after_fetch_load_into_makes_no_request(tmp_path, s3_proxy):
    url, state = s3_proxy.new_url(), blank()
    store = Store(url, cache=tmp_path / "cache")
    for step in train(tmp_path / "run", [1, 2, 3], remotes=[Remote(url, only="model")]):
        assert store.fetch("latest", "model") == step
        s3_proxy.reset_counts()
        assert store.load_into(state, step if step == 2 else "latest") == step
        assert s3_proxy.count() == 0 and flat(state) == flat(weights_at(step))
    store.fetch(3, "model")
    assert store.load_into(state, 1) == 1 and flat(state) == flat(weights_at(1))
    store.fetch(3, "model")
    with pytest.raises(NotFoundError, match="partial copy"):
        store.load_into(state | {"other": 1}, 3)


def test_fetch_needs_a_cache_that_can_keep_the_step(tmp_path, monkeypatch):
    list(train(tmp_path / "store", [1]))
    with pytest.raises(ValueError, match="cache=FOLDER"):
        Store(tmp_path / "store").fetch("latest")
    monkeypatch.setattr("casckpt._base.system.free_disk_space", lambda path: 1000)
    with pytest.warns(UserWarning, match="cannot keep all"), pytest.raises(CasckptError, match="cannot keep step 1"):
        Store(tmp_path / "store", cache=tmp_path / "cache").fetch("latest")
