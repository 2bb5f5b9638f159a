"""How many requests are on their way at once, and what a resume on an empty disk costs."""

import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from casckpt import Keep, Run, Store
from casckpt._backends import s3, s3_upload, window
from casckpt._backends.s3 import S3Backend
from casckpt._backends.urls import open_backend
from casckpt._backends.window import RequestWindow
from casckpt._base.errors import TransientError
from casckpt._store.repo import chunks
from tests.helpers.following import blank, train, weights_at
from tests.helpers.runs import PATIENCE, flat, noise, size_of
from tests.servers.buckets import BUCKET

pytestmark = [pytest.mark.usefixtures("without_syncing"), pytest.mark.filterwarnings("error::casckpt.CasckptWarning")]

PACK = "packs/0/pack.bin"
PARTS = [bytes([1]) * (s3_upload.PART_SIZE + 5), bytearray(s3_upload.PART_SIZE - 5), memoryview(b"end")]


def sizes_of_window(monkeypatch, seconds, *, item_size=0):
    """The requests in flight each time that an answer is awaited, if each takes that long. None ends until then."""
    gates, started, in_flight, clock = {}, [], [], threading.local()
    take_first = RequestWindow._take_first

    def request(number):
        gates.setdefault(number, threading.Event()).wait(PATIENCE)
        clock.now = seconds
        return number

    def awaiting(self, pending):
        gate, result = gates.setdefault(len(in_flight), threading.Event()), pending[0].answer_and_seconds.result
        pending[0].answer_and_seconds.result = lambda: gate.set() or result()
        in_flight.append(len(started) - len(in_flight))
        return take_first(self, pending)

    monkeypatch.setattr(window, "clock", SimpleNamespace(monotonic=lambda: getattr(clock, "now", 0)))
    monkeypatch.setattr(RequestWindow, "_take_first", awaiting)
    items = (started.append(number) or number for number in range(200))
    assert [answer() for answer in RequestWindow(request, 8, 48).map(items, lambda _: item_size)] == list(range(200))
    return in_flight


@pytest.mark.parametrize(("seconds", "item_size", "most"), [(0.1, 0, 48), (5, 0, 8), (0.1, 8 << 20, 20)])
def test_the_window_grows_while_the_link_and_the_memory_allow(monkeypatch, seconds, item_size, most):
    assert max(sizes_of_window(monkeypatch, seconds, item_size=item_size)) == most


@pytest.mark.parametrize("waits", [False, True])
def test_a_folder_is_read_ahead_only_if_reads_wait_for_the_disk(clock, waits):
    def read(_):
        clock.advance(1 if waits else 0)
        return threading.get_ident()

    clock.set_speed(0)
    threads = [answer() for answer in RequestWindow(read, 0, 16).map(range(20))]
    assert threads[0] == threading.get_ident() and (threads[-1] != threads[0]) == waits


def test_requests_are_made_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert window.at_once(abs, [-1, -2, -3], 2) == [1, 2, 3]


def test_a_bucket_is_read_with_32_requests_at_once(tmp_path, s3_proxy, monkeypatch, clock):
    url, state = s3_proxy.new_url(), {f"t{number}": noise(number, 2000) for number in range(120)}
    with Run(tmp_path, remotes=[url]) as run:
        run.save(1, state)
    monkeypatch.setattr(S3Backend, "read_batch", 1)
    clock.set_speed(0)  # So that every answer counts as quick.
    waiting, most, changed = [], [0], threading.Condition()

    def answer_late(request):
        with changed:
            waiting.append(request)
            most[0] = max(most[0], len(waiting))
            changed.notify_all()
            changed.wait_for(lambda: most[0] >= 32, 0.5)
        reply = s3_proxy.answer(request)
        waiting.pop()
        return reply

    s3_proxy.intercept(answer_late, match="GET .*/packs/")
    assert flat(Store(url).load()) == flat(state)
    assert most[0] >= 32


@pytest.mark.parametrize("steps", [1, 4])
def test_a_resume_on_an_empty_disk_fetches_and_decodes_each_chunk_once(tmp_path, s3_proxy, monkeypatch, steps):
    def with_twin(state):
        return state | {"twin": state["model"]["a"].copy()}

    url, decoded, decodes = s3_proxy.new_url(), Counter(), chunks.decodes
    list(train(tmp_path / "first", range(1, steps + 1), lambda step: with_twin(weights_at(step)), remotes=[url]))
    monkeypatch.setattr(chunks, "decodes", lambda chain, *rest: decoded.update([chain[-1].id]) or decodes(chain, *rest))
    hashed, chunk_id = [], chunks.chunk_id
    monkeypatch.setattr(chunks, "chunk_id", lambda plain: hashed.append(len(plain)) or chunk_id(plain))
    s3_proxy.reset_counts()
    with Run(tmp_path / "second", keep=Keep(last=2), remotes=[url]) as run:
        assert run.resume(state := with_twin(blank())) == steps
        assert set(decoded.values()) == {1} and len(hashed) <= len(decoded)
        assert s3_proxy.bytes_down < 1.1 * size_of(tmp_path / "first/packs")
    assert flat(state) == flat(Store(tmp_path / "second").load()) == flat(with_twin(weights_at(steps)))
    assert Store(tmp_path / "second").verify().damaged == ()


def test_what_the_state_does_not_need_is_pulled_too(tmp_path):
    (tmp_path / "notes").write_bytes(noise(1, 5000).tobytes())
    with Run(tmp_path / "first", remotes=[tmp_path / "remote"]) as run:
        run.save(1, {"weights": noise(0, 5000)}, files={"notes": tmp_path / "notes"})
    with Run(tmp_path / "second", remotes=[tmp_path / "remote"]) as run:
        assert run.resume({"weights": np.zeros_like(noise(0, 5000))}) == 1
    with Run(tmp_path / "second") as run:
        run.restore_files(tmp_path / "out")
    assert (tmp_path / "out/notes").read_bytes() == (tmp_path / "notes").read_bytes()


@pytest.fixture
def fast_bucket(s3_proxy, monkeypatch):
    """A backend that has found its link to be fast."""
    monkeypatch.setattr(s3, "_FAST_UPLOAD", 0)
    backend = open_backend(s3_proxy.new_url())
    backend.put("packs/0/first.bin", PARTS)
    backend.delete(["packs/0/first.bin"])
    assert s3_proxy.count("partNumber") == 0
    return backend


def test_a_large_pack_goes_in_parts_over_a_fast_link(fast_bucket, s3_proxy):
    fast_bucket.put(PACK, PARTS)
    assert s3_proxy.count("partNumber") == 3
    assert fast_bucket.list("packs/") == [PACK] and fast_bucket.get(PACK) == b"".join(PARTS)


def test_deleting_the_temporary_name_frees_the_parts_of_a_put_that_broke(fast_bucket, s3_proxy):
    key = fast_bucket._key(PACK)
    uploads = partial(s3_proxy.upstream.client().list_multipart_uploads, Bucket=BUCKET, Prefix=key)
    s3_proxy.fail(500, match="partNumber=2")
    with pytest.raises(TransientError):
        fast_bucket.put(PACK, PARTS)
    assert fast_bucket.list("packs/") == [f"{PACK}.tmp"] and uploads().get("Uploads")
    fast_bucket.delete([f"{PACK}.tmp"])
    assert fast_bucket.list("packs/") == [] and not uploads().get("Uploads")


@pytest.mark.parametrize("refused", ["GET .*uploads", "DELETE .*uploadId"])
def test_a_user_who_could_not_clear_up_sends_no_parts(fast_bucket, s3_proxy, refused):
    s3_proxy.fail(403, match=refused)
    fast_bucket.put(PACK, PARTS)
    assert s3_proxy.count("^POST") == 0 and fast_bucket.get(PACK) == b"".join(PARTS)


def test_a_service_that_refuses_parts_gets_the_next_attempt_whole(fast_bucket, s3_proxy):
    s3_proxy.fail(400, match="partNumber")
    with pytest.raises(TransientError):
        fast_bucket.put(PACK, PARTS)
    fast_bucket.put("packs/0/again.bin", PARTS)
    assert fast_bucket.get("packs/0/again.bin") == b"".join(PARTS)


def test_parts_are_checked_by_md5_where_crc32_may_be_unknown(fast_bucket, s3_proxy, monkeypatch):
    monkeypatch.setattr(s3_upload, "_takes_crc32", lambda client: False)
    sums = []
    s3_proxy.intercept(lambda sent: sums.append(sent.headers["Content-MD5"]) or s3_proxy.answer(sent), match="partNum")
    fast_bucket.put(PACK, PARTS)
    assert len(set(filter(None, sums))) == 3 and fast_bucket.get(PACK) == b"".join(PARTS)


def test_a_start_lists_and_probes_a_bucket_at_once(tmp_path, s3_proxy):
    together = threading.Barrier(3, timeout=PATIENCE)

    def answer_together(request):
        together.wait()
        return s3_proxy.answer(request)

    s3_proxy.intercept(answer_together, match="^PUT .*probe|^GET .*prefix=[^&]*format")
    Run(tmp_path, remotes=[s3_proxy.new_url()]).close()
    assert s3_proxy.count("^PUT .*probe") == 2 and not together.broken
