"""What makes `casckpt watch` and `run` fail or refuse to start, and what does not."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from casckpt import Keep, Run, Store
from casckpt._base.errors import DamagedError
from casckpt._watch.watcher import Watcher
from tests.helpers.commands import invoke
from tests.helpers.runs import flip_a_bit, state_at, steps_in
from tests.watch.watching import (
    files_at,
    needs_posix,
    once,
    quickly,  # noqa: F401  # An autouse fixture.
    write_file,
    write_last,
    write_trainer,
)

pytestmark = pytest.mark.usefixtures("without_syncing")


def run(script, *options, code=0):
    return invoke("run", "out", "ckpt", *options, "--", "sh", "-c", script, code=code).stderr


def write_nan(name, step):
    return write_file(name, step, iter_num=step, optimizer={}, model={"w": torch.full((40,), torch.nan)})


def test_a_run_keeps_the_step_whose_file_is_cut_short_and_the_one_before():
    with Run("ckpt", keep=Keep(last=1)) as saver:
        saver.save(1, state_at(1), files={"extra.pt": write_last(1)})
        os.truncate("out/ckpt.pt", 1000)
        with pytest.raises(DamagedError, match=r"step 2 is saved.*cut short"):
            saver.save(2, state_at(2), files={"extra.pt": "out/ckpt.pt"})
    assert steps_in("ckpt") == [1, 2]


@needs_posix
def test_watch_and_run_fail_if_they_stored_nothing():
    assert "nothing was stored" in once(code=3)
    assert "nothing was stored" in run("exit 7", code=7)
    run("echo {} > out/config.json; echo > out/weights.unknown")
    assert files_at() == ["config.json", "weights.unknown"]


def test_watch_fails_if_a_token_keeps_a_checkpoint_out():
    write_file("step_1.pt", 1)
    write_file("step_2.pt", 2, hub_token="hf_" + "aB" * 17)
    assert "step_2.pt" in once(code=1).splitlines()[-1]
    assert steps_in("ckpt") == [1] and files_at() == ["step_1.pt"]


@pytest.fixture
def api_key(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789abcdef" * 2)
    return key


def test_a_checkpoint_with_a_secret_variable_is_neither_stored_nor_deleted(api_key, monkeypatch):
    for step in (1, 2, 3, 4):
        write_file(f"step_{step}.pt", step, key=api_key if step > 1 else "")
    said = once("--remote", "remote", "--delete-originals", code=1)
    assert "the value of WANDB_API_KEY" in said.splitlines()[-1] and api_key not in said
    assert steps_in("ckpt") == steps_in("remote") == [1] and len(os.listdir("out")) == 4
    monkeypatch.delenv("WANDB_API_KEY")
    once()
    assert steps_in("ckpt") == [1, 2, 3, 4]


HASH = "9f86d081884c7d659a2feaa0c55ad015"
HARMLESS = {
    "GPG_KEY": "A035C8C19219BA821ECEA86B64E628F8D684696D",
    "PUBLIC_KEY": "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl me@laptop",
    "TOKENIZERS_PARALLELISM": "false",
    "TOKENIZER_PATH": f"/models/{HASH}",
    "SSH_KEY_PATH": f"/home/me/.ssh/{HASH}",
    "CACHE_KEY": f"linux-pip-{HASH}",
    "COMET_EXPERIMENT_KEY": HASH,
    "SWEEP_KEY": "shakespeare20250131-Qwen25Coder7B",
    "METRIC_KEY": "eval_MeanAveragePrecision",
    "S3_KEY": f"datasets/{HASH}/train.bin",
    "RESUME_TOKEN": "llama3-8b-sft-lr3e-4-seed42",
    "PAD_TOKEN": "[unused_pad_token_0]",
    "TOKEN_CACHE": f"/scratch/not-on-this-node/{HASH}",
    "TOKEN_SHARDS": f"s3://bucket/{HASH}",
    "SECRET_PROJECT": "the-next-model-2025",
    "WANDB_SECRET": "/run/secrets/not-on-this-node",
    "AZUREML_RUN_TOKEN_EXPIRY": "2025-01-31T12:30:00.0000000",
}


@needs_posix
def test_variables_that_only_sound_secret_stop_no_trainer_and_cost_no_file(monkeypatch):
    for name, value in HARMLESS.items():
        monkeypatch.setenv(name, value)
    write_file("../first", 1, iter_num=1, arguments=HARMLESS)
    assert "secret" not in run("cp first out/ckpt.pt; printenv GPG_KEY CACHE_KEY TOKEN_CACHE > out/config.yaml")
    assert steps_in("ckpt") == [1] and files_at() == ["ckpt.pt", "config.yaml"]


def test_a_library_whose_symbols_look_like_a_token_is_stored():
    write_last(1)
    Path("out/hf_xet.abi3.so").write_bytes(b"\x7fELF\0_ZN6hf_xet15PyXetUploadInfo17h0123456789abcdefE\0")
    once()
    assert files_at() == ["ckpt.pt", "hf_xet.abi3.so"]


def test_a_secret_of_any_usual_form_is_found(monkeypatch):
    secrets = {
        "KAGGLE_KEY": HASH,
        "GITHUB_TOKEN": "ghp_" + "aB3x" * 9,
        "CI_JOB_TOKEN": "glcbt-64_xK9pQ2mZ7vLw3-Rt8yN",
        "SERVICE_TOKEN_2": "123e4567-e89b-12d3-a456-426614174000",
        "CLIENT_SECRET": "/Qx8Zr+dW4/kP0aa=",
        "OPENAI_API_KEY": "sk-local-development",
        "GPG_KEY_PASSPHRASE": "open sesame, please",
        "PGPASSWORD": "correct horse battery",
    }
    write_last(1)
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
        Path("out", f"{name}.txt").write_text(value)
    once()
    assert files_at() == ["ckpt.pt"]


@pytest.mark.parametrize(("name", "start"), [("agent.unknown", b"\0"), ("meta_300.json", b"{} ")])
def test_a_secret_in_any_file_that_the_trainer_may_need_is_an_error(api_key, name, start):
    write_last(1)
    Path("out", name).write_bytes(start + api_key.encode())
    assert name in once(code=1).splitlines()[-1] and files_at() == ["ckpt.pt"]


@needs_posix
def test_run_stops_a_trainer_whose_first_checkpoint_has_a_secret_and_resumes_it_once_it_is_mended(api_key):
    write_file("../with_key", 1, iter_num=1, key=api_key)
    write_last(2, "../without")
    said = run("cp with_key out/ckpt.pt; exec sleep 600", code=2)
    assert "was stopped" in said and "WANDB_API_KEY" in said and not list(Path("ckpt").glob("packs/*/*"))
    run("sleep 0.1; cmp with_key out/ckpt.pt && cp without out/ckpt.pt")
    assert steps_in("ckpt") == [2]


@needs_posix
def test_run_does_not_resume_from_a_stale_checkpoint_that_a_secret_keeps_in_place(api_key):
    write_last(2)
    once()
    os.rename("out", "elsewhere")
    write_file("ckpt.pt", 1, iter_num=1, key=api_key)
    assert "move 'ckpt.pt' away" in run("touch started", code=2) and not os.path.exists("started")


def test_watch_neither_stores_nor_deletes_a_file_of_secrets():
    for step in (1, 2):
        (write_trainer(step) / ".env").write_text("PASSWORD=x")
    assert ".env holds a secret" in once("--delete-originals")
    assert steps_in("ckpt") == [1, 2] and "checkpoint-2/optimizer.pt" in files_at()
    assert "checkpoint-2/.env" not in files_at()
    assert os.path.exists("out/checkpoint-1/.env")


def test_watch_fails_on_a_misnamed_best_metric_and_rotates_nothing_out():
    for step in (1, 2, 3):
        write_trainer(step)
    assert "'eval_loss'" in once("--keep-last", 1, "--keep-best", "val_loss", code=2)
    assert steps_in("ckpt") == [1]


@needs_posix
def test_run_stops_the_trainer_at_a_misnamed_best_metric():
    write_trainer(1, folder="source")
    assert "'eval_loss'" in run("cp -r source/* out; exec sleep 600", "--keep-best", "val_loss", code=2)
    assert steps_in("ckpt") == [1]


def test_watch_goes_on_after_a_step_with_nan():
    write_nan("step_1.pt", 1)
    once()
    write_last(2, "step_2.pt")
    once()
    assert steps_in("ckpt") == [1, 2]


@needs_posix
def test_run_goes_on_watching_after_an_unforeseen_error(monkeypatch):
    take_in = Watcher.take_in

    def fail_once(watcher, trainer):
        if os.path.exists("started") and not os.path.exists("failed"):
            Path("failed").touch()
            raise RuntimeError("unforeseen")
        take_in(watcher, trainer)

    monkeypatch.setattr(Watcher, "take_in", fail_once)
    write_trainer(1, folder="source")
    script = """touch started; until test -e failed; do sleep 0.02; done; cp -r source/* out
        for _ in $(seq 500); do test -d ckpt/steps/main && break; sleep 0.02; done; ls ckpt/steps > seen"""
    assert "unforeseen" in run(script)
    assert Path("seen").read_text().split() == ["main"]


@needs_posix
@pytest.mark.parametrize("name", ["ckpt.pt", "step_{}.pt"])
@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "only in the folder"])
def test_run_does_not_start_on_nan_and_rewinding_is_the_way_out(name, is_stored):
    write_last(1, name.format(1))
    once()
    for step in (2, 3):
        write_nan(name.format(step), step)
        if is_stored:
            once("--keep-last", 1)
    assert "rewind" in run("touch started", code=1)
    assert not os.path.exists("started")
    invoke("rewind", "ckpt", "healthy")
    run("cp -r out seen")
    assert [torch.load(path)["iter_num"] for path in Path("seen").iterdir()] == [1]
    assert Store("ckpt").info().step == 1


@needs_posix
def test_run_does_not_start_without_the_trainers_best():
    write_trainer(1, best=1)
    once()
    packs = list(Path("ckpt").glob("packs/*/*"))
    write_trainer(5, best=1)
    once()
    flip_a_bit(max(packs, key=os.path.getsize))
    shutil.rmtree("out")
    assert "damaged" in run("touch started", code=5)
    assert not os.path.exists("started")


@needs_posix
def test_a_first_start_is_not_refused_for_what_the_trainer_wrote():
    write_trainer(1, until="trainer_state.json")
    run("exit 7", code=7)
    run("exit 7", code=7)
    write_trainer(1, folder="store/out")
    invoke("watch", "store/out", "store", "--once")
    assert steps_in("store") == [1]
