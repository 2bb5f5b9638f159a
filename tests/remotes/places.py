"""Runs a test on some kinds of remote only, where what it checks lies above the backend."""

import pytest

from tests.servers.fixtures import FSSPEC_KINDS


def on(*kinds):
    """Gives `remote_url` these kinds, and those that `make test-storage` adds."""
    return pytest.mark.parametrize("remote_url", [*kinds, *FSSPEC_KINDS], indirect=True)
