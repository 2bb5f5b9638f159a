import compileall
import gc
import os
import re

import pytest

# Set before any client is imported, and inherited by child processes: no test may find real credentials,
# or look for a metadata server.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testkey",
    AWS_SECRET_ACCESS_KEY="testsecret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    CLOUDSDK_CONFIG=os.devnull,
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_TOKEN_PATH=os.devnull,
    # Otherwise importing bitsandbytes, as PEFT does, asks the real Hub for this kernel.
    LOCAL_KERNELS=f"kernels-community/quantization-bitsandbytes={os.devnull}",
    JAX_PLATFORMS="cpu",
    OMP_NUM_THREADS="1",
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "HF_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS"):
    os.environ.pop(name, None)

pytest.register_assert_rewrite("tests.helpers.runs", "tests.helpers.launching")

pytest_plugins = ["tests.servers.fixtures"]


def pytest_sessionstart(session):
    """Compiles once what child processes import. Where Python writes no bytecode, each would compile it again."""
    for folder in ("casckpt", "tests"):
        compileall.compile_dir(
            session.config.rootpath / folder, quiet=2, rx=re.compile(r"\btests.data\b|\btest_\w+\.py$")
        )


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would scan all that the frameworks have imported.


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Keeps the key that signs a run's remotes out of the developer's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(params=["numpy", "c"])
def each_version(request, monkeypatch):
    from casckpt import _codec  # Not at the top: numpy has to load after the environment is set.
    from tests.codec.versions import use_numpy

    if request.param == "numpy":
        use_numpy(monkeypatch)
    elif not _codec.NATIVE:
        pytest.skip("the C kernels are not in use")


@pytest.fixture
def without_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def clock(monkeypatch):
    from tests.helpers.clock import MovableClock  # Not at the top: numpy has to load after the environment is set.

    return MovableClock().install(monkeypatch)
