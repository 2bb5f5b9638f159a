"""Delta chains: what they cost in a store and on the wire, and what damage to a link does."""

import random

import numpy as np
import pytest
from ml_dtypes import bfloat16

from casckpt import DamagedError, Keep, Remote, Run, Store
from tests.helpers.commands import invoke
from tests.helpers.faults import Fault, injected
from tests.helpers.runs import flat, heard, index_of, size_of, steps_in

pytestmark = pytest.mark.usefixtures("without_syncing")

COUNT = 100_000
PLAIN = 2 * 2 * COUNT


def training(steps, share=0.03, dtype="bfloat16"):
    """Each step's state. As in a fine-tune in bf16, a few of the weights move in the last bit."""
    draw = np.random.default_rng(0)
    weights = (draw.normal(size=(2, COUNT)) * 0.05).astype(bfloat16)
    for step in range(1, steps + 1):
        moves = (draw.random(weights.shape) < share) * draw.choice([-1, 1], weights.shape)
        weights = (weights.view("i2") + moves).astype("i2").view(bfloat16)
        yield step, {"model": {"a": weights[0].astype(dtype), "b": weights[1].astype(dtype)}}


def saved(folder, steps, **options):
    states = dict(training(steps))
    with Run(folder, **options) as run:
        for step, state in states.items():
            run.save(step, state)
    return states


def depths(url):
    index = index_of(url)
    return {len(index.delta_chain(chunk)) - 1 for chunk in index.copies}


def test_each_later_save_costs_only_its_own_changes_and_chains_are_bounded(tmp_path, each_version):
    states = saved(tmp_path, 40)
    added = [info.added_size / PLAIN for info in Store(tmp_path).ls()]
    assert max(added[1:33]) < 0.03 and sum(added[1:]) / 39 < 0.03
    assert depths(tmp_path) == set(range(33))
    for step in (1, 2, 33, 34, 40):
        assert flat(Store(tmp_path).load(step)) == flat(states[step])


def test_a_new_process_goes_on_with_the_chain(tmp_path):
    for step, state in training(4):
        with Run(tmp_path) as run:
            run.resume({"model": {name: values.copy() for name, values in state["model"].items()}})
            run.save(step, state)
    assert depths(tmp_path) == {0, 1, 2, 3}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore:.*more than max_size")
def test_a_chain_never_makes_a_store_larger_than_plain_files(tmp_path, seed):
    choose = random.Random(seed)
    policies = [Keep(last=1), Keep(last=2), Keep(best="loss"), Keep(last=1, every=9), Keep(max_size=2 * PLAIN), None]
    local, remote = tmp_path / "local", tmp_path / "remote"
    target = Remote(remote, keep=policies[2 * seed + 1], every=[None, 4, None][seed])
    with Run(local, keep=policies[2 * seed], remotes=[target]) as run:
        for step, state in training(24, [0.25, 0.03, 0.1][seed]):
            run.save(step, state, metrics={"loss": choose.random()})
            run.wait()
            for place in (local, remote):
                assert size_of(place) <= 1.01 * PLAIN * len(steps_in(place)) + 10_000
    for place in (local, remote):
        invoke("gc", place, "--keep-last", 1, "--no-keep-best")
        assert size_of(place) <= 1.01 * PLAIN + 10_000
        assert flat(Store(place).load()) == flat(state)


def test_under_rotation_chains_start_over_without_a_new_root(tmp_path):
    added, rarely_changed = [], np.linspace(1, 2, 2000).astype(bfloat16)
    with Run(tmp_path, keep=Keep(last=2)) as run:
        for step, state in training(24):
            # Its chain has a link in each of the first packs, and then stands still.
            rarely_changed.view("u2")[min(step, 12)] = 0
            run.save(step, state | {"norm": rarely_changed})
            added.append(run.info().added_size / PLAIN)
    assert sum(share > 0.04 for share in added[1:]) == 1 and max(added[1:]) < 0.2


def test_du_counts_the_links_that_a_step_needs(tmp_path):
    saved(tmp_path, 6)
    store = Store(tmp_path)
    steps = store.du().steps
    assert [usage.needed_size for usage in steps] == sorted(usage.needed_size for usage in steps)
    assert steps[-1].needed_size > 0.9 * sum(usage.info.added_size for usage in steps)
    assert steps[2].freed_size < 0.01 * PLAIN < steps[-1].freed_size
    store.rm(1, 2, 3, 4, 5)
    assert store.verify().damaged == () and depths(tmp_path) == set(range(6))


def rot_link(folder, depth):
    index = index_of(folder)
    link = min(
        (chain[-1] for chain in map(index.delta_chain, index.copies) if len(chain) == depth + 1), key=lambda e: e.offset
    )
    data = bytearray((path := folder / link.pack.path).read_bytes())
    data[link.offset + link.length // 2] ^= 16
    path.write_bytes(data)


@pytest.mark.parametrize("source_has_the_links", [True, False])
@pytest.mark.filterwarnings("ignore:some stored bytes")
def test_rotten_links_are_found_named_and_mended(tmp_path, source_has_the_links):
    states, store = saved(local := tmp_path / "local", 7), Store(local)
    for step in [()] if source_has_the_links else range(3, 8):
        store.push(tmp_path / "copy", *([step] if step else []))
    rot_link(local, 2)
    rot_link(local, 4)
    found = store.verify().damaged
    assert [(damage.step, damage.tensors) for damage in found] == [(step, ("model.a",)) for step in range(3, 8)]
    assert flat(store.load(2)) == flat(states[2])
    with pytest.raises(DamagedError, match=r"model\.a"):
        store.load(7)
    assert Store(local).verify(repair_from=tmp_path / "copy").damaged == ()
    for step, state in states.items():
        assert flat(Store(local).load(step)) == flat(state)


def test_no_later_step_relies_on_a_rotten_link(tmp_path):
    with heard() as said, Run(tmp_path, keep=Keep(last=2)) as run:
        for step, state in training(7):
            run.save(step, state)
            run.wait()
            if step == 5:
                rot_link(tmp_path, 2)
    assert "damaged" in said()
    assert flat(Store(tmp_path).load(7)) == flat(state) and Store(tmp_path).verify().damaged == ()


def test_a_pull_fetches_only_the_new_links_and_says_so(tmp_path, s3_proxy):
    states, url, mirror = saved(tmp_path / "local", 5), s3_proxy.new_url(), Store(tmp_path / "mirror")
    Store(tmp_path / "local").push(url)
    mirror.pull(url, 2)
    for step, most in [(3, 0.04), (5, 0.07)]:
        s3_proxy.reset_counts()
        sent = mirror.pull(url, step).sent_size
        assert 0.015 * PLAIN < sent < most * PLAIN
        assert sent < s3_proxy.bytes_down < sent + 30_000  # The rest is listings.
        assert flat(mirror.load(step)) == flat(states[step])


def test_each_step_of_a_push_is_listed_with_what_it_added_itself(tmp_path):
    saved(tmp_path / "local", 4)
    sent = Store(tmp_path / "local").push(tmp_path / "remote").sent_size
    assert sum(info.added_size for info in Store(tmp_path / "remote").ls()) == pytest.approx(sent, rel=0.01)


def test_one_step_from_deep_in_a_chain_goes_without_the_chain(tmp_path):
    states = saved(tmp_path / "local", 20)
    assert Store(tmp_path / "local").push(tmp_path / "remote", 12).sent_size < 0.7 * PLAIN
    # Eight links, merged into one.
    assert Store(tmp_path / "local").push(tmp_path / "remote", 20).sent_size < 0.11 * PLAIN
    assert depths(tmp_path / "remote") == {0, 1}
    assert flat(Store(tmp_path / "remote").load()) == flat(states[20])


@pytest.mark.parametrize("in_cloud", [False, True])
@pytest.mark.parametrize(
    ("options", "dtype", "most"),
    [
        ({}, "bfloat16", 0.04),
        ({"every": 10}, "bfloat16", 0.15),
        ({"only": "model.a"}, "bfloat16", 0.025),
        ({"precision": {"model": "bf16"}}, "float32", 0.04),
    ],
    ids=["each step", "cadence", "subset", "precision"],
)
def test_a_push_sends_the_difference_from_what_the_remote_holds(tmp_path, in_cloud, options, dtype, most):
    url, added = tmp_path / "remote", {}
    with (
        injected(Fault(), buckets=[url] if in_cloud else []),
        Run(tmp_path / "local", keep=Keep(last=1), remotes=[Remote(url, **options)]) as run,
    ):
        for step, state in training(30 if "every" in options else 8, dtype=dtype):
            run.save(step, state)
            run.wait()
            if step % options.get("every", 1) == 0:
                added[step] = Store(url).info().added_size / PLAIN
    first, *later = added.values()
    assert later and sum(later) / len(later) < most < first
    assert flat(Store(url).load(only="model.a")) == flat({"model": {"a": state["model"]["a"]}})


def test_a_chain_costs_a_resume_few_requests_and_the_next_push_few_bytes(tmp_path, s3_proxy):
    url, draw = s3_proxy.new_url(), np.random.default_rng(0)
    state = {"w": draw.normal(size=1 << 20).astype("float16")}
    state = {"w": np.concatenate([np.roll(state["w"], shift) for shift in range(12)])}

    def move():
        state["w"].view("u2")[draw.integers(len(state["w"]), size=100_000)] ^= 1

    with Run(tmp_path / "a", remotes=[url]) as run:
        for step in range(1, 6):
            move()
            run.save(step, state)
            run.wait()
    with Run(tmp_path / "b", remotes=[url]) as run:
        s3_proxy.reset_counts()
        resumed = {"w": np.zeros_like(state["w"])}
        assert run.resume(resumed) == 5 and flat(resumed) == flat(state)
        # The root comes in six parts. Were the four links fetched with each, there would be over 30.
        assert s3_proxy.count(r"GET .*packs/.*\.bin") < 21
        move()
        s3_proxy.reset_counts()
        run.save(6, state)
    assert s3_proxy.bytes_up < 0.02 * state["w"].nbytes
