"""The event recipe logs to the run that the script started, and to no other."""

import subprocess
import sys

from mlflow import MlflowClient

from tests.helpers.launching import EXAMPLES
from tests.schedulers.jobs import require_only_loopback


def test_events_reach_the_scripts_own_run(tmp_path, monkeypatch):
    require_only_loopback()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "tracking").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    subprocess.run([sys.executable, EXAMPLES / "mlflow_events.py", tmp_path / "remote"], cwd=tmp_path, check=True)
    (run,) = (client := MlflowClient()).search_runs(["0"])
    for name in ("ckpt/saved_bytes", "ckpt/pushed_seconds"):
        assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, name)) == [10, 20, 30]
    assert "loss" in run.data.metrics
