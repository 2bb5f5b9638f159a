"""`storage_options` reach their service, and nothing else."""

import copy
import logging
import pickle
import traceback

import pytest

from casckpt import CasckptError, Publish, Remote, Run, Store
from casckpt._backends import s3_upload
from casckpt._backends.urls import open_backend
from casckpt._base.errors import UsageError
from tests.helpers.runs import files_in, flat, resumed, save_steps, state_at
from tests.servers.buckets import BUCKET, KMS_KEY
from tests.servers.fixtures import drop_credentials
from tests.servers.hub import READ_TOKEN, WRITE_TOKEN
from tests.servers.loopback import Proxy, free_port

pytestmark = pytest.mark.usefixtures("without_syncing", "clock")
SECRET = "hush-" + "0123456789" * 3


@pytest.fixture(autouse=True)
def nothing_in_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("casckpt._base.tokens._given_secrets", [])
    drop_credentials(monkeypatch)


def options_for(server, **more):
    return {"endpoint_url": server.endpoint, "key": "testkey", "secret": "testsecret", **more}


def keys_in(server, url):
    listed = server.client().list_objects_v2(Bucket=BUCKET, Prefix=url.rpartition("/")[2])
    return [item["Key"] for item in listed.get("Contents", ())]


@pytest.fixture
def profiles(minio_server, moto_server, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile one]\nendpoint_url = {minio_server.endpoint}\n"
        "aws_access_key_id = testkey\naws_secret_access_key = testsecret\n"
        "[profile two]\nservices = two\naws_access_key_id = other\naws_secret_access_key = other\n"
        f"[services two]\ns3 =\n  endpoint_url = {moto_server.endpoint}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))


@pytest.mark.parametrize("how", ["options", "urls"])
def test_two_services_with_one_name_work_side_by_side(how, profiles, minio_server, moto_server, tmp_path):
    url = minio_server.new_url()
    first, second = {
        "options": [
            Remote(url, storage_options={"profile": "one"}),
            Remote(url, every=2, storage_options={"profile": "one", "endpoint_url": moto_server.endpoint}),
        ],
        "urls": [Remote(f"{url}?profile=one"), Remote(f"{url}/?profile=two", every=2)],
    }[how]
    save_steps(tmp_path / "a", [1, 2], remotes=[first, second])
    manifests = [sum("/steps/" in key for key in keys_in(server, url)) for server in (minio_server, moto_server)]
    assert manifests[0] > manifests[1] > 0
    assert resumed(tmp_path / "b", remotes=[second]) == 2
    assert resumed(tmp_path / "c", 1, remotes=[second, first]) == 1


def test_a_tag_reaches_a_profile_but_never_a_place_whose_options_are_unknown(profiles, minio_server, tmp_path):
    one, other, options = f"{minio_server.new_url()}?profile=one", minio_server.new_url(), options_for(minio_server)
    save_steps(tmp_path / "a", [1], remotes=[one, Remote(other, storage_options=options)])
    with pytest.raises(CasckptError, match=f"{other} was given storage_options"):
        Store(tmp_path / "a").tag(1, "paper")
    assert (Store(one).info().tags, Store(other, storage_options=options).info().tags) == (("paper",), ())


@pytest.mark.parametrize("way_out", ["push", "start"])
def test_a_tag_and_a_rewind_reach_such_a_place_by_the_way_that_the_refusal_names(way_out, memory_url, tmp_path):
    remote, local = Remote(memory_url, storage_options={"global_store": True}), Store(tmp_path / "a")
    save_steps(tmp_path / "a", [1, 2, 3], remotes=[remote])
    with pytest.raises(CasckptError, match="was given storage_options"):
        local.tag(1, "paper")
    with pytest.raises(CasckptError, match=r"Remote\(url, storage_options=...\).url.*push.*--local"):
        local.rewind(2)
    local.rewind(2, local=True)
    if way_out == "push":
        local.push(remote.url)
    else:
        resumed(tmp_path / "a", remotes=[remote])
    assert (resumed(tmp_path / "b", remotes=[remote]), Store(remote.url).info("paper").step) == (2, 1)


def test_they_reach_no_store_log_or_event(moto_server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "casckpt")
    url, options, events = moto_server.new_url(), options_for(moto_server, secret=SECRET), []
    remotes = [Remote(url, storage_options=options), Publish(f"{url}/model", storage_options=options)]
    config = {"remotes": remotes, "args": {"secret": SECRET}}
    save_steps(tmp_path, [1], remotes=remotes, config=config, on_event=events.append)
    with Run(tmp_path, remotes=remotes) as run:
        shown = [run, remotes, run.steps(), Store(tmp_path).info().config, caplog.text]
        shown += [Store(remotes[0].url)]
    seen = [repr(shown).encode(), pickle.dumps(events), pickle.dumps(caplog.records)]
    seen += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    seen += [
        moto_server.client().get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys_in(moto_server, url)
    ]
    assert url in caplog.text and any(key.endswith("model.safetensors") for key in keys_in(moto_server, url))
    assert not [text for text in (SECRET, "testkey", moto_server.endpoint) if text.encode() in b"".join(seen)]


@pytest.mark.parametrize(
    "options",
    [{"profile": "hush"}, {"endpoint_url": "hush hush"}, {"region": "hush!"}],
)
def test_they_reach_no_error(options):
    with pytest.raises(CasckptError, match=r"s3://bucket/p.*storage_options") as caught:
        open_backend("s3://bucket/p", {"key": "key", "secret": "secret", **options}).list("steps/")
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_a_start_is_not_refused_for_a_publish_inside_the_remote(s3_server, tmp_path):
    url, options = s3_server.new_url(), options_for(s3_server)
    open_backend(f"{url}/model", options).upload_file("old.pt", __file__)
    remote = Remote(url, storage_options=options)
    with pytest.raises(CasckptError, match=rf"'{url}/new\?"):
        resumed(tmp_path, remotes=[remote])
    assert resumed(tmp_path, remotes=[remote, Publish(f"{url}/model", storage_options=options)]) == 0


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("ckpt", {"profile": "hush"}, "a folder takes no"),
        ("s3://b/p", "hush", "a dict"),
        ("s3://b/p", {"client_kwargs": {"endpoint": "hush"}}, "no storage option 'endpoint'; it takes endpoint_url"),
        ("s3://b/p?profile=a", {"profile": "hush"}, "drop one"),
        ("gs://b/p", {"key": "hush"}, "it takes token"),
        ("hf://me/x", {"key": "hush"}, "it takes token"),
    ],
)
def test_wrong_ones_are_refused_at_once(url, options, words):
    for kind in (Remote, Publish, Store):
        with pytest.raises(UsageError, match=words) as caught:
            kind(url, storage_options=options)
        assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"s3_additional_kwargs": {"ServerSideEncryption": "AES256"}}, "AES256"),
        ({"sse_kms_key_id": KMS_KEY}, "aws:kms"),
    ],
)
def test_every_object_is_encrypted_where_that_is_asked_for(asked, expected, minio_server, tmp_path):
    url, options = minio_server.new_url(), options_for(minio_server, **asked)
    save_steps(tmp_path / "a", [1], remotes=[Remote(url, storage_options=options)])
    backend, large = open_backend(url, options), bytes(2 * s3_upload.PART_SIZE)
    backend._put_in_parts(backend._key("packs/a/large.bin"), [large])
    (tmp_path / "large").write_bytes(large)
    backend.upload_file("model.safetensors", tmp_path / "large")
    client = minio_server.client()
    found = [
        client.head_object(Bucket=BUCKET, Key=key).get("ServerSideEncryption") for key in keys_in(minio_server, url)
    ]
    assert len(found) > 4 and set(found) == {expected}
    assert resumed(tmp_path / "b", remotes=[Remote(url, storage_options=options)]) == 1


def test_a_service_that_ignores_the_encryption_is_refused(s3_server, tmp_path):
    def without_encryption(request):
        reply = proxy.answer(request)
        reply.headers.pop("X-Amz-Server-Side-Encryption", None)
        return reply

    with Proxy(s3_server) as proxy, pytest.raises(UsageError, match="does not confirm"):
        proxy.intercept(without_encryption)
        Run(
            tmp_path,
            remotes=[Remote(proxy.new_url(), storage_options=options_for(proxy, ServerSideEncryption="AES256"))],
        )


def test_a_hub_token_of_its_own(hub_repo_url, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    save_steps(tmp_path / "a", [1], remotes=[Remote(hub_repo_url, storage_options={"token": WRITE_TOKEN})])
    assert Store(hub_repo_url).info().step == 1


def test_gcs_credentials_of_its_own(gcs_proxy, tmp_path, monkeypatch):
    from google.oauth2.credentials import Credentials

    drop_credentials(monkeypatch)
    tokens = set()
    gcs_proxy.intercept(lambda request: tokens.add(request.headers["Authorization"]) or gcs_proxy.answer(request))
    assert open_backend(gcs_proxy.new_url(), {"token": Credentials("given")}).list("steps/") == []
    assert tokens == {"Bearer given"}


def test_a_pickled_store_opens_the_same_place_with_only_the_credentials_that_it_was_given(
    s3_server, tmp_path, monkeypatch
):
    url, options = s3_server.new_url(), options_for(s3_server)
    save_steps(tmp_path / "a", [1], remotes=[pickle.loads(pickle.dumps(Remote(url, storage_options=options)))])
    monkeypatch.chdir(tmp_path)
    stores = [Store("a", cache="cache", progress=lambda done, total: None), Store(url, storage_options=options)]
    with monkeypatch.context() as patch:
        for name, value in s3_server.environment.items():
            patch.setenv(name, value)
        assert (from_environment := Store(url)).ls()
        assert b"testsecret" not in pickle.dumps(from_environment) and b"testkey" not in pickle.dumps(from_environment)
        assert pickle.loads(pickle.dumps(from_environment)).ls()
    assert [store.ls() for store in stores]
    pickles = pickle.dumps(stores)
    monkeypatch.chdir(tmp_path / "a")
    for store in (*pickle.loads(pickles), *copy.deepcopy(stores)):
        assert flat(store.load()) == flat(state_at(1))
    assert files_in(tmp_path / "cache")


@pytest.mark.parametrize("name", ["CONNECTION_STRING", "ACCOUNT_KEY", "SAS_TOKEN", "CLIENT_SECRET"])
def test_azures_secrets_in_the_environment_reach_no_store(name, tmp_path, monkeypatch):
    monkeypatch.setenv(f"AZURE_STORAGE_{name}", SECRET)
    with Run(tmp_path, config={"login": SECRET}) as run:
        with pytest.raises(UsageError, match="token"):
            run.save(1, {"login": SECRET})
        run.save(1, state_at(1))
    assert SECRET not in repr(Store(tmp_path).info().config)
