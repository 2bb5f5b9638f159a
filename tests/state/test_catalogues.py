"""A sample of `python -m bench sweep`: other people's catalogues resume wherever their own files do."""

import functools

import pytest

import casckpt
from bench.catalogues import outcomes

pytestmark = pytest.mark.usefixtures("quick_compiling")


def assert_no_failures(found):
    found = list(found)
    assert [outcome for outcome in found if outcome.is_failure] == []
    assert any(not outcome.unbroken and not outcome.casckpt for outcome in found)


@pytest.mark.parametrize(
    ("catalogue", "stride"),
    [("optim_db", 31), ("module_db", 29), ("schedulers", 5), ("pytorch_optimizer", 13), ("optax", 19)],
)
def test_a_spread(catalogue, stride):
    assert_no_failures(outcomes(catalogue, stride))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rank 2", "nero", "soap", "splus"])
def test_optimizers_with_helpers_odd_shapes_or_odd_layouts(name):
    assert_no_failures(outcomes("pytorch_optimizer", containing=name))


def test_the_sweep_notices_state_that_is_not_restored(monkeypatch):
    monkeypatch.setattr(casckpt.Run, "resume", functools.partialmethod(casckpt.Run.resume, only="model"))
    outcome = next(outcomes("schedulers"))
    assert outcome.is_failure and outcome.casckpt == "differs from step 5 on"
