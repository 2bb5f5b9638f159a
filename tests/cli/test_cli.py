"""The command line: its reports, exit codes and manners."""

import fcntl
import os
import pty
import re
import shlex
import shutil
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import casckpt
from casckpt._cli import main
from tests.helpers.commands import contents_of, failure, invoke, report
from tests.helpers.runs import noise, size_of

pytestmark = pytest.mark.usefixtures("without_syncing")

CHUNK = 1 << 19  # In float32 elements.


def write_step(parent, step, tensors):
    (folder := parent / f"step-{step}").mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def save_step(store, step, tensors, *options):
    return report("save", store, write_step(store.parent, step, tensors), "--step", step, *options)


def steps(store, *options):
    return [row["step"] for row in report("ls", store, *options)["steps"]]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for step, loss in ((1, "0.5"), (2, "nan"), (3, "0.7")):
        tensors = {"frozen": noise(0, 50_000), f"own{step}": noise(step, 20_000)}
        save_step(folder / "store", step, tensors, "--metric", f"loss={loss}", "--best", "loss")
    return folder


@pytest.fixture
def store(original, tmp_path):
    """Three steps that share one tensor, and have one each of their own. Their files lie beside the store."""
    return shutil.copytree(original, tmp_path, dirs_exist_ok=True) / "store"


def test_ls_and_show(store):
    invoke("tag", store, "best", "first try")
    rows = report("ls", store)["steps"]
    assert [(row["step"], row["metrics"], row["tags"]) for row in rows] == [
        (1, {"loss": 0.5}, ["first try"]),
        (2, {"loss": None}, []),
        (3, {"loss": 0.7}, []),
    ]
    assert rows[0]["plain_size"] == size_of(store.parent / "step-1")
    assert rows[1]["added_size"] < 80_000 < rows[0]["added_size"]
    assert re.search(r"1 +\d+[sm] +0.5 +best, first try +280 kB", invoke("ls", store).stdout)
    assert re.search(
        r"\nmodel.safetensors/frozen +float32 +\[50000\](.*\n)+config.json +2 B", invoke("show", store, 1).stdout
    )


def test_show_says_what_was_rounded_and_prints_any_config(tmp_path):
    config = {"rate": float("inf"), "salt": b"\xff", (1, 2): {3}}
    with casckpt.Run(tmp_path, precision={"optimizer": "bf16"}, config=config) as run:
        run.save(1, {"model": {"w": noise(0, 100)}, "optimizer": [noise(0, 100)]})
    assert "optimizer rounded to bfloat16" in invoke("show", tmp_path, 1).stdout
    found = {row["path"]: row["rounded_to"] for row in report("show", tmp_path, 1)["tensors"]}
    assert found == {"model.w": None, "optimizer.0": "bfloat16"}


def test_du_tells_what_rm_frees(store):
    usage, before = report("du", store), size_of(store)
    # The sizes of the log and of tags are in no listing, and so are not counted.
    uncounted = sum(path.stat().st_size for path in store.rglob("*") if path.suffix in (".log", ".tag"))
    assert usage["stored_size"] == before - uncounted
    assert [row["needed_size"] > 3 * row["freed_size"] for row in usage["steps"]] == [True] * 3
    assert "as plain files" in invoke("du", store).stdout
    freed = report("rm", store, 1)["freed_size"]
    assert freed == before - size_of(store) == pytest.approx(usage["steps"][0]["freed_size"], rel=0.02)
    assert steps(store) == [2, 3]


def test_du_counts_what_another_run_shares(store):
    invoke("save", store, store.parent / "step-3", "--step", 1, "--run", "fork")
    rows = report("du", store, "--run", "main")["steps"]
    assert [row["freed_size"] > 60_000 for row in rows] == [True, True, False]


def test_diff(tmp_path):
    store, weight = tmp_path / "store", noise(0, 1000)
    broken = np.concatenate([[np.nan, np.nan, np.inf], weight[3:]], dtype=np.float32)
    old = dict.fromkeys(("same", "scaled", "broken", "cast", "reshaped", "removed"), weight)
    new = {
        "same": weight,
        "scaled": weight * 1.5,
        "broken": broken,
        "cast": weight.astype(np.float64),
        "reshaped": weight.reshape(10, 100),
        "added": broken,
    }
    save_step(store, 1, old)
    save_step(store, 2, new)
    found = report("diff", store, 1, 2)
    rows = {row.pop("path").partition("/")[2]: list(row.values()) for row in found["tensors"]}
    assert rows == {
        "same": ["same", None, None, None, None],
        "scaled": ["changed", pytest.approx(0.5), 0, 0, None],
        "broken": ["changed", 0, 2, 1, None],
        "cast": ["changed", 0, 0, 0, "float32[1000] -> float64[1000]"],
        "reshaped": ["changed", None, 0, 0, "float32[1000] -> float32[10, 100]"],
        "added": ["added", None, 2, 1, None],
        "removed": ["removed", None, None, None, None],
    }
    assert [row["status"] for row in found["files"]] == ["same", "changed"]
    assert "/same" not in invoke("diff", store, 1, 2).stdout
    assert "/same" in invoke("diff", store, 1, 2, "--all").stdout


@pytest.mark.parametrize(("changed", "chunks_read"), [(CHUNK + 5, 1), (3 * CHUNK, 2)])
@pytest.mark.filterwarnings("ignore:.*is suspect")
def test_diff_reads_only_changed_chunks_even_when_the_file_is_renamed(tmp_path, changed, chunks_read):
    weight, read = noise(0, 3 * CHUNK + 4), []
    store = casckpt.Store(tmp_path / "store", progress=lambda done, total: read.append(done))
    for step in (9, 10):
        weight[changed] = np.nan if step == 10 else 0
        np.save(tmp_path / f"w-{step}.npy", weight)
        store.save(tmp_path / f"w-{step}.npy", step)
    read.clear()
    (change,) = store.diff(9, 10).tensors
    assert (change.path, change.status, change.nan) == ("w-10.npy", "changed", 1)
    assert len(read) == 2 * chunks_read  # A tail of a few bytes brings the chunk before it along.


def test_estimate_matches_real_saves_and_writes_nothing(tmp_path):
    weight = noise(0, CHUNK + 1000)
    folders = [write_step(tmp_path, step, {"w": weight + 1e-5 * noise(step, weight.size)}) for step in (1, 2, 3)]
    before = contents_of(tmp_path)
    estimate = report("estimate", *folders)
    assert "total" in invoke("estimate", *folders).stdout
    assert contents_of(tmp_path) == before
    real = [report("save", tmp_path / "store", folder, "--step", n) for n, folder in enumerate(folders)]
    added = [row["added_size"] for row in estimate["steps"]]
    assert added == pytest.approx([row["added_size"] for row in real], rel=0.002)
    assert added[1] < 0.6 * added[0]
    assert estimate["stored_size"] == pytest.approx(size_of(tmp_path / "store"), rel=0.002)


def test_gc(store):
    assert report("gc", store)["removed"] == []
    before = contents_of(store)
    planned = report("gc", store, "--keep-last", 1, "--keep-best", "loss", "--dry-run")
    rules = ["--max-size", "1 KiB", "--keep-last=1", "--dry-run"]
    assert "Would remove 1 step (2)" in invoke("gc", store, *rules).stdout
    assert "Would remove 2 steps (1, 2)" in invoke("gc", store, *rules, "--no-keep-best").stdout
    assert contents_of(store) == before
    done = report("gc", store, "--keep-last", 1, "--keep-best", "loss")
    assert done == planned and steps(store) == [1, 3]


def test_tags_move_protect_and_go(store):
    invoke("tag", store, 1, "good")
    invoke("tag", store, 2, "good")
    invoke("gc", store, "--keep-last", 1, "--no-keep-best")
    assert steps(store) == [2, 3]
    invoke("tag", store, "good", "good", "--delete")
    failure("show", store, "good", code=3)


def test_save_refuses_swapped_arguments(store):
    before = contents_of(store.parent)
    assert "the order is" in failure("save", store.parent / "step-1", store, "--step", 1, code=2)
    assert contents_of(store.parent) == before


def test_runs(store):
    invoke("save", store, store.parent / "step-1", "--step", 7, "--run", "essai é")
    assert steps(store) == [7, 1, 2, 3] and steps(store, "--run", "essai é") == [7]
    assert {row["status"] for row in report("diff", store, "essai é:latest", 1)["tensors"]} == {"same"}


def test_every_command_on_a_url(store, remote_url, tmp_path):
    assert [row["step"] for row in report("push", store, remote_url, 1, 2)["steps"]] == [1, 2]
    assert "up to date" in invoke("push", store, remote_url, 1).stdout
    assert [len(row["remotes"]) for row in report("ls", store)["steps"]] == [1, 1, 0]
    invoke("save", remote_url, tmp_path / "step-3", "--step", 4, "--tag", "direct")
    invoke("tag", remote_url, 1, "first")
    assert steps(remote_url) == [1, 2, 4]
    assert len(report("show", remote_url, "first")["tensors"]) == 2
    assert len(report("du", remote_url)["steps"]) == 3
    assert len(report("diff", remote_url, 1, "direct")["tensors"]) == 3
    invoke("gc", remote_url, "--keep-last", 1)
    invoke("rm", remote_url, "first")
    assert report("verify", remote_url) == {"checked": 1, "damaged": [], "repaired": []}
    invoke("export", remote_url, 4, tmp_path / "exported")
    assert sorted(load_file(tmp_path / "exported" / "model.safetensors")) == ["frozen", "own3"]
    invoke("pull", tmp_path / "pulled", remote_url)
    for number, source in enumerate((remote_url, tmp_path / "pulled")):
        invoke("restore", source, "direct", tmp_path / f"out{number}")
        assert contents_of(tmp_path / f"out{number}") == contents_of(tmp_path / "step-3")


def test_export_to_a_url(store, remote_url, tmp_path):
    from casckpt._backends.urls import open_backend

    files = report("export", store, 1, remote_url)["files"]
    invoke("export", store, 1, tmp_path / "local")
    assert "--overwrite" in failure("export", store, 2, remote_url, code=2)
    for name in files:
        assert open_backend(remote_url).get(name) == (tmp_path / "local" / name).read_bytes()
    invoke("export", store, 2, remote_url, "--overwrite")
    assert b"own2" in open_backend(remote_url).get("model.safetensors")


def test_squash_history(store, hub_repo_url, tmp_path):
    for step in (1, 2):
        invoke("push", store, hub_repo_url, step)
    invoke("gc", hub_repo_url, "--squash-history")
    assert report("verify", hub_repo_url)["checked"] == 2
    assert "only Hub repos" in failure("gc", store, "--squash-history", "--keep-last", 1, code=2)
    assert steps(store) == [1, 2, 3]


def test_damage_is_named_and_repaired(store, folder_url):
    invoke("push", store, folder_url)
    largest = max(store.glob("packs/*/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(bytes(100) + largest.read_bytes()[100:])
    assert "frozen" in invoke("verify", store, code=5).stdout
    assert len(report("verify", store, code=5)["damaged"]) == 3
    assert invoke("verify", store, "--repair-from", folder_url).stdout.count("Repaired") == 3
    invoke("verify", store)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("ls missing", 3, "no store"),
        ("ls store --run other", 3, "'main'"),
        ("show store 9", 3, "no step 9"),
        ("save store missing --step 9", 3, "does not exist"),
        ("estimate missing", 3, "does not exist"),
        ("save store step-1 --step 3", 2, "already at step 3"),
        ("save store step-1 --step -1", 2, "whole number"),
        ("save store step-1 --step 9 --metric loss=0,5", 2, "NAME=NUMBER"),
        ("save store step-1 --step 9 --metric loss", 2, "NAME=NUMBER"),
        ("save store step-1 --step 9 --exclude *", 2, "no files"),
        ("restore store 1 step-1/config.json", 2, "is a file"),
        ("restore store 1 step-1/config.json/below", 2, "cannot write"),
        ("restore store 1 s3://bucket/out", 2, "not a URL"),
        ("gc store --keep-last 0", 2, "at least 1"),
        ("gc store --max-size 1,5GB", 2, "comma"),
        ("gc store --top 2", 2, "--keep-best"),
        ("tag store 1 latest", 2, "choose another"),
        ("ls nonesuch://host/path", 2, "s3://"),
        ("push store unmounted/drive/ckpt", 2, "mount"),
    ],
)
def test_a_mistake_gets_one_line_and_its_exit_code(store, monkeypatch, line, code, message):
    monkeypatch.chdir(store.parent)
    before = contents_of(".")
    said = failure(*line.split(), code=code)
    assert message in said and said.count("\n") == 1
    assert contents_of(".") == before


@pytest.mark.parametrize("name", sorted(main.commands.keys() - {"watch", "run"}))
def test_each_help_has_an_example_that_parses(name):
    example = re.search(rf"Example:\n +casckpt {name} (.*)", invoke(name, "--help").stdout)
    main.commands[name].make_context(name, [*shlex.split(example[1]), "--json"])


def on_a_terminal(*args):
    reading, writing = pty.openpty()
    fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
    # The bar comes at once, and not only after a long wait.
    script = "import tqdm, casckpt._cli, casckpt._base.progress as bar; bar.QUIET_SECONDS = 0; casckpt._cli.main()"
    command = [sys.executable, "-c", script, *map(str, args)]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(command, stdout=writing, stderr=writing, env=environment):
        os.close(writing)
        output = b""
        with suppress(OSError):  # Linux ends a terminal's output with EIO.
            while data := os.read(reading, 1 << 16):
                output += data
    os.close(reading)
    return output.decode()


def test_bars_only_on_a_terminal(store):
    assert "Verifying" in on_a_terminal("verify", store)
    result = invoke("verify", store)
    assert (result.stdout, result.stderr) == ("Checked 3 steps: all intact.\n", "")


def test_control_characters_in_users_text_are_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    text, store = "[red]x[/b]\x1b]0;title\x07\u202e", tmp_path / "store"
    save_step(store, 1, {text: noise(0, 4)}, "--tag", text, "--metric", f"{text}=1", "--run", text)
    outputs = [invoke("ls", store).stdout, invoke("show", store, 1).stdout]
    assert all("\x1b[1m" in output for output in outputs)
    for output in [*outputs, failure("show", store, text + "!", code=3), failure("ls", store, text, code=2)]:
        assert r"[red]x[/b]\x1b]0;title\x07\u202e" in output
        assert "\x1b]" not in output and "\u202e" not in output


def test_ls_and_files_need_no_heavy_library(store):
    def imported(*args):
        command = [sys.executable, "-X", "importtime", "-m", "casckpt", *map(str, args)]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return set(re.findall(r"\| +(\w+)$", log, re.MULTILINE))

    assert imported("ls", store) & {"click", "numpy", "torch", "boto3", "huggingface_hub"} == {"click"}
    assert imported("save", store, store.parent / "step-1", "--step", 4) & {"numpy", "torch"} == {"numpy"}


def test_gc_says_why_it_removed_no_step(store):
    assert "such as --keep-last 2" in invoke("gc", store).stdout
    invoke("tag", store, 2, "wanted")
    assert "the tagged" in invoke("gc", store, "--keep-last", 1).stdout


def test_an_export_says_that_what_is_named_like_a_file_is_a_folder(store):
    assert "--format torch" in invoke("export", store, 1, store.parent / "folder.pt").stdout
    assert "--format torch" not in invoke("export", store, 1, store.parent / "file.pt", "--format", "torch").stdout
