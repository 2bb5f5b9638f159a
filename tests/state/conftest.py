from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """No test here may get a warning that it does not expect."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.filterwarnings("error::casckpt.CasckptWarning"), append=False)


@pytest.fixture(autouse=True)
def _unsynced(without_syncing):
    """No test here is about the disk."""


@pytest.fixture
def quick_compiling():
    """Compiling takes most of the time of a test with JAX."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def stopping_workers(monkeypatch):
    """Stops the workers of torchdata's loaders. If the cycle collector does, it waits five seconds for each."""
    from torchdata.stateful_dataloader.stateful_dataloader import _StatefulMultiProcessingDataLoaderIter as Iterator

    started, start = [], Iterator.__init__

    def start_and_note(iterator, *arguments):
        started.append(iterator)
        start(iterator, *arguments)

    monkeypatch.setattr(Iterator, "__init__", start_and_note)
    yield
    for iterator in started:
        iterator._shutdown_workers()
