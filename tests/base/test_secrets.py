"""What must not reach other people: secrets, private files, and the checkpoints themselves."""

import argparse
import json
import os
import pickle
import stat
from pathlib import Path

import pytest

from casckpt import CasckptError, Remote, Run, Store
from casckpt._base.errors import UsageError
from tests.helpers.commands import failure, invoke
from tests.helpers.runs import noise, state_at, steps_in
from tests.servers.buckets import BUCKET
from tests.servers.fixtures import drop_credentials, publish
from tests.servers.loopback import Reply

pytestmark = pytest.mark.usefixtures("without_syncing", "clock")
needs_modes = pytest.mark.skipif(os.name != "posix", reason="files have no permission bits")

TOKEN = "hf_" + "aB" * 17
GIT_HASH = "9fceb02d0ae598e95dc970b74767f19372d61af8"
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nbm90IGEga2V5\n-----END OPENSSH PRIVATE KEY-----\n"
SECRET_FILES = {
    ".env": "PASSWORD=x",
    ".env.local": "PASSWORD=x",
    ".git/config": "[remote]",
    "deploy/key": PRIVATE_KEY,
    "account.json": json.dumps({"private_key": PRIVATE_KEY}),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def write(path, content, mode=0o644):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)
    return path


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def files_at(store, ref="latest"):
    return [file.path for file in Store(store).show(ref).files]


def test_names_that_only_resemble_a_token_are_untouched():
    names = [f"rlhf_{GIT_HASH}", f"model_hf_{GIT_HASH}", "rlhf_Llama3InstructRewardModelBaselineSeed42"]
    write("out/trainer_state.json", json.dumps({"runs": names}))
    with Run("ckpt", config={"names": names}) as run:
        run.save(1, {"names": names}, files={"out": "out"})
    assert Store("ckpt").load() == Store("ckpt").info().config == {"names": names}
    assert files_at("ckpt") == ["out/trainer_state.json"]


def test_a_token_is_found_after_a_length_byte_or_an_escape():
    after_a_letter = pickle.dumps(TOKEN.ljust(ord("l")), protocol=4)
    assert b"lhf_" in after_a_letter
    for content in (after_a_letter, pickle.dumps(TOKEN, protocol=2), json.dumps([f"mine:\n{TOKEN}"])):
        with pytest.raises(UsageError, match="access token"):
            Store("ckpt").save(write("arguments", content), 1)


def test_secrets_from_the_environment_are_masked_in_a_config(monkeypatch, tmp_path):
    secrets = {"WANDB_API_KEY": GIT_HASH, "GITHUB_TOKEN": "ghp_" + "x" * 36, "PGPASSWORD": "correct horse battery"}
    harmless = {
        "TOKENIZERS_PARALLELISM": "false",
        "TOKENIZER": "meta-llama/Llama-3.1-8B",
        "EOS_TOKEN": "<|end_of_the_text|>",
        "IMAGE_KEY": "observation.images.top",
        "SSH_KEY": str(tmp_path),
        "API_KEY_FILE": "/run/secrets/not-on-this-machine",
    }
    for name, value in (secrets | harmless).items():
        monkeypatch.setenv(name, value)
    args = argparse.Namespace(**secrets, **harmless, hub=TOKEN, code=[f"https://{secrets['GITHUB_TOKEN']}@host/code"])
    with Run("ckpt", config=args, remotes=["remote"]) as run:
        run.save(1, state_at(1))
    masked = dict.fromkeys([*secrets, "hub"], "<token>") | {"code": ["https://<token>@host/code"]}
    assert Store("remote").info().config == masked | harmless


def test_a_secret_that_differs_or_is_unset_does_not_refuse_a_restart(monkeypatch):
    def resume(key, host="host"):
        with Run("ckpt", config={"key": key, "url": f"https://{key}@{host}/[code]"}) as run:
            return run.resume(state_at(0))

    monkeypatch.setenv("WANDB_API_KEY", GIT_HASH)
    with Run("ckpt", config={"key": GIT_HASH, "url": f"https://{GIT_HASH}@host/[code]"}) as run:
        run.save(1, state_at(1))
    monkeypatch.setenv("WANDB_API_KEY", "b" * 40)
    assert resume("b" * 40) == 1
    monkeypatch.delenv("WANDB_API_KEY")
    assert resume(None) == resume(GIT_HASH) == 1
    with pytest.raises(UsageError, match="config differs"):
        resume(None, "another")


def test_a_config_that_is_a_mapping_only_by_its_methods():
    class LikeWandbs:
        def keys(self):
            return ["lr"]

        def __getitem__(self, key):
            return {"lr": 0.1}[key]

    with Run("ckpt", config=LikeWandbs()) as run:
        run.save(1, state_at(1))
    assert Store("ckpt").info().config == {"lr": 0.1}


@pytest.mark.parametrize("name", SECRET_FILES)
def test_a_file_of_secrets_is_refused(name):
    write("code/train.py", 'HEADER = "-----BEGIN PRIVATE KEY-----"')
    write("code/.env.example", "PASSWORD=")
    secret = write(f"code/{name}", SECRET_FILES[name])
    with Run("ckpt") as run:
        for files in ({"code": "code"}, {"renamed": secret}):
            with pytest.raises(UsageError, match="naming only what you want"):
                run.save(1, state_at(1), files=files)
    assert "--exclude" in failure("save", "ckpt", "code", "--step", 1, code=2)
    assert Store("ckpt").ls() == []
    invoke("save", "ckpt", "code", "--step", 1, "--exclude", name.partition("/")[0])
    assert files_at("ckpt") == [".env.example", "train.py"]


def test_a_secret_that_appears_later_is_refused_and_the_step_is_kept():
    write("code/train.py", "")
    with Run("ckpt", remotes=["remote"]) as run:
        run.save(1, state_at(1), files={"code": "code"})
        write("code/.env", "PASSWORD=x")
        with pytest.raises(UsageError, match=r"step 2 is saved.*\.env"):
            run.save(2, state_at(2), files={"code": "code"})
    assert steps_in("remote") == [1, 2] and files_at("remote") == ["code/train.py"]


@needs_modes
@pytest.mark.filterwarnings("ignore:.*tensors that are in no file")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o700], ids=oct)
def test_a_private_file_stays_private(mode):
    write("out/private", noise(1).tobytes(), mode)
    write("out/open", "anyone")
    with Run("ckpt", remotes=["remote"]) as run:
        run.save(1, state_at(1), files={"private": "out/private", "open": "out/open"})
    Store("remote").push("pushed")
    Store("saved").save("out", 1)
    for store in ("ckpt", "remote", "pushed", "saved"):
        assert {mode_of(path) for path in Path(store).rglob("*.bin")} == {mode & 0o666}
        for out in (f"from {store}", "out"):
            Store(store).restore("latest", out, overwrite=True)
            assert (mode_of(f"{out}/private"), mode_of(f"{out}/open")) == (mode, 0o644)


@needs_modes
def test_a_file_that_is_made_private_later():
    store, path = Store("ckpt"), write("file", noise(1).tobytes())
    store.save(path, 1)
    assert mode_of("ckpt/packs") == 0o755
    path.chmod(0o600)
    store.restore(1, ".", overwrite=True)
    assert mode_of(path) == 0o600
    store.save(path, 2)
    assert mode_of("ckpt/packs") == mode_of("ckpt/steps") == 0o700


@needs_modes
def test_a_private_file_does_not_lock_other_users_out_of_their_store():
    if os.geteuid():
        pytest.skip("only root can play another user")
    Store("ckpt").save(write("theirs", "anyone"), 1, run="theirs")
    os.chown("ckpt/steps/theirs", 12345, 12345)
    with pytest.raises(UsageError, match="other users"):
        Store("ckpt").save(write("mine", "only me", 0o600), 1)
    assert mode_of("ckpt/packs") == 0o755 and Store("ckpt").runs() == ["theirs"]


@pytest.mark.parametrize("served", ["s3", "hub_repo", "hub_bucket"], indirect=True)
def test_a_public_place_is_written_to_only_with_leave(served, monkeypatch):
    url, server = served
    with Run("ckpt", remotes=[url]) as run:
        run.save(1, state_at(1))
    publish(server, url)
    with Run("ckpt") as run:
        run.save(2, state_at(2))
    with pytest.raises(UsageError, match="public=True"):
        Run("ckpt", remotes=[url])
    write("out/model_3.pt", noise(3).tobytes())
    commands = [
        ("push", "ckpt", url),
        ("save", url, "out/model_3.pt"),
        ("watch", "out", "watched", "--once", "--run", "watched", "--remote", url),
    ]
    for command in commands:
        assert "--public" in failure(*command, code=2)
    with Run("reader", remotes=[Remote(url, read_only=True)]) as run:
        assert run.resume(state_at(0)) == 1
    assert Store(url).runs() == ["main"] and steps_in(url) == [1]
    monkeypatch.setattr("casckpt._watch.watcher.SETTLE", 0)
    os.utime("out/model_3.pt", (0, 0))
    for command in commands:
        invoke(*command, "--public")
    assert [info.step for info in Store(url).ls()] == [1, 2, 3, 3]


def test_a_bucket_that_serves_its_objects_but_lists_none_is_public(s3_server, s3_url):
    everyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    statement = everyone | {"Resource": f"arn:aws:s3:::{s3_url.removeprefix('s3://')}/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    s3_server.client().put_bucket_policy(Bucket=BUCKET, Policy=policy)
    with pytest.raises(UsageError, match="is public"):
        Store(s3_url).save(write("file", "mine"), 1)
    assert not s3_server.client().list_objects_v2(Bucket=BUCKET, Prefix=s3_url.rpartition("/")[2])["KeyCount"]


def test_a_google_bucket_is_public_if_it_serves_a_request_without_credentials(gcs_proxy, monkeypatch):
    from google.oauth2.credentials import Credentials

    url = gcs_proxy.new_url()
    drop_credentials(monkeypatch)
    monkeypatch.setattr("google.auth.default", lambda **_: (Credentials("dummy"), None))
    with pytest.raises(UsageError, match="is public"):
        Store(url).save(write("file", "mine"), 1)

    def admit_only_the_owner(request):
        is_signed = "authorization" in map(str.lower, request.headers)
        return gcs_proxy.answer(request) if is_signed else Reply(401, b"", {})

    gcs_proxy.intercept(admit_only_the_owner, match="^GET")
    assert Store(url).save("file", 1).step == 1


@pytest.mark.filterwarnings("ignore:checkpoints cannot be pushed for now", "ignore:a push failed")
def test_a_public_repo_that_was_down_at_the_start_gets_nothing(hub, hub_repo_url):
    publish(hub, hub_repo_url)
    hub.fail(503)
    run = Run("ckpt", remotes=[hub_repo_url])
    hub.recover()
    with pytest.raises(CasckptError, match="is public"), run:
        run.save(1, state_at(1))
    assert steps_in("ckpt") == [1] and hub[hub_repo_url].commits == 0
