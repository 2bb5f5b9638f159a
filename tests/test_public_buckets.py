"""A public bucket or repo is read without credentials, and never written that way."""

import json

import pytest

from casckpt import CasckptError, Store
from casckpt._backends.urls import open_backend
from tests.runs import flat, save_steps, state_at
from tests.servers.buckets import BUCKET
from tests.servers.fixtures import drop_credentials, point_at


def test_a_public_store_loads_and_takes_no_push(served, tmp_path, monkeypatch):
    url, server = served
    save_steps(tmp_path / "a", [1], remotes=[url])
    save_steps(tmp_path / "a", [2])
    if url.startswith("hf"):
        server[url].private = False
    elif url.startswith("s3"):
        publish(server.upstream, url)
    drop_credentials(monkeypatch)
    signed = []
    server.intercept(lambda request: signed.append("Authorization" in request.headers) or server.answer(request))
    Store(tmp_path / "b").pull(url)
    assert flat(Store(url).load()) == flat(Store(tmp_path / "b").load()) == flat(state_at(1))
    with pytest.raises(CasckptError, match=r"needs (credentials|a token)"):
        Store(tmp_path / "a").push(url)
    assert signed and not any(signed)
    assert [info.step for info in Store(url).ls()] == [1]


def test_credentials_that_turn_up_later_are_used(minio_server, monkeypatch):
    backend = open_backend(point_at(minio_server, monkeypatch).new_url())
    with monkeypatch.context() as patch, pytest.raises(CasckptError, match="needs credentials"):
        drop_credentials(patch)
        backend.list("steps/")
    assert backend.list("steps/") == []


def publish(server, url):
    prefix, everyone = url.rpartition("/")[2], {"Effect": "Allow", "Principal": "*"}
    statements = [
        {**everyone, "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{BUCKET}/{prefix}/*"},
        {
            **everyone,
            "Action": "s3:ListBucket",
            "Resource": f"arn:aws:s3:::{BUCKET}",
            "Condition": {"StringLike": {"s3:prefix": f"{prefix}/*"}},
        },
    ]
    policy = {"Version": "2012-10-17", "Statement": statements}
    server.client().put_bucket_policy(Bucket=BUCKET, Policy=json.dumps(policy))
