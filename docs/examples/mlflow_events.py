"""Logs the size and time of each save and push to MLflow: python mlflow_events.py REMOTE"""

import sys

import mlflow
import numpy as np

import casckpt

with mlflow.start_run() as tracked:

    def on_event(event):
        numbers = {f"ckpt/{event.kind}_bytes": event.size, f"ckpt/{event.kind}_seconds": event.seconds}
        # MLflow's active run belongs to the thread that started it. Without the id, this one would start another.
        mlflow.log_metrics(numbers, step=event.step, run_id=tracked.info.run_id)

    state = {"weights": np.zeros(1000)}
    with casckpt.Run("ckpt", remotes=[sys.argv[1]], every=10, on_event=on_event) as run:
        for step in range(run.resume(state) + 1, 31):
            state["weights"] += 0.1 * (1 - state["weights"])
            mlflow.log_metric("loss", (1 - state["weights"]).mean(), step=step)
            if run.due(step):
                run.save(step, state)
            if run.should_stop:
                break
