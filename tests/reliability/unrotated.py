"""Makes stores as jobs leave them that are each killed between their save and their prune."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def unrotated():
    def no_prune(collector, history, *arguments, **options):
        return history

    with mock.patch("casckpt._run.rotation.prune", no_prune), mock.patch("casckpt._run.push.sync.prune", no_prune):
        yield
