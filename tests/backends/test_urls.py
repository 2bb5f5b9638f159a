"""Locations as users type them."""

from pathlib import Path

import pytest

from casckpt._backends.urls import is_url, open_backend
from casckpt._base.errors import UsageError


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (" S3://bucket//a b/é/ ", "s3://bucket/a b/é"),
        ("s3://bucket", "s3://bucket"),
        ("s3://bucket/run:1/me@home", "s3://bucket/run:1/me@home"),
        ("s3://bucket/p/?profile=r2", "s3://bucket/p?profile=r2"),
        ("GS://bucket/", "gs://bucket"),
        ("hf://models/me/x@main/", "hf://me/x"),
        ("hf://Datasets/me/x@a%2Fb//sub", "hf://datasets/me/x@a%2Fb/sub"),
        ("hf://buckets/me/x/sub/", "hf://buckets/me/x/sub"),
        ("hf://models/dataset/x", "hf://models/dataset/x"),
    ],
)
def test_urls_as_typed(typed, clean):
    assert is_url(typed)
    assert open_backend(typed).url == open_backend(clean).url == clean


def test_folders_as_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "a é"
    forms = [
        folder,
        f"{folder}/",
        "~/a é",
        folder.as_uri(),
        f"file://localhost{folder}",
        Path(folder.as_uri()),
    ]
    assert {open_backend(form).url for form in forms} == {str(folder)}
    assert not any(map(is_url, [folder, "ckpt", "run:1", r"C:\ckpt", "C://ckpt"]))


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("", "not a location"),
        (None, "not a location"),
        ("s3:/bucket", "two slashes"),
        (Path("s3://bucket"), "two slashes"),
        ("s3://", "no valid bucket"),
        ("s3://host:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3://key:hush/hush@bucket/p", "credentials"),
        ("hf://me:hush@me/x", "credentials"),
        ("https://hush@host/x", "credentials"),
        ("s3://bucket/p?secret=hush", "options"),
        ("s3://bucket/../p", r"'\.\.'"),
        ("s3://bucket/a\nb", "control"),
        pytest.param("s3://bucket/" + ":" * 100_000, "bytes", id="long"),
        ("gcs://bucket/p", "gs://bucket/p"),
        ("s3://bucket/p?profile=a&secret=hush", "options"),
        ("gs://bucket/p?profile=a", "options"),
        ("s3://bucket/p?options=0123abcd", "never stored"),
        ("sftp://me:hush@host/p", "credentials"),
        ("sftp://me:hu/hush@host/p", "credentials"),
        ("az://container/p?sig=hush", "options"),
        (Path("az://container/p"), "two slashes"),
        ("simplecache::sftp://me:hush@host/p", "last URL alone"),
        ("http://host/p", "s3://BUCKET"),
        ("file://relative/p", "absolute"),
        ("https://huggingface.co/datasets/me/x/tree/main", "as hf://datasets/me/x$"),
        ("hf://x", "OWNER/NAME"),
        ("hf://datasets/x", "OWNER/NAME"),
        ("hf://spaces/me/x", "OWNER/NAME"),
        ("hf://dataset/me/x", "hf://datasets/"),
        ("hf://me/x@", "branch"),
        ("hf://buckets/me/x@dev", "branch"),
    ],
)
def test_wrong_urls(typed, words):
    with pytest.raises(UsageError, match=words) as caught:
        open_backend(typed)
    assert "hush" not in str(caught.value)
