"""Ray Train with two workers: python ray_train.py STORE REMOTE RESULTS

STORE is a folder on each node. RESULTS is Ray's own storage. Give all as absolute paths or URLs.
"""

import sys
import tempfile
from pathlib import Path

import ray.train
import torch
from ray.train.torch import TorchConfig, TorchTrainer, prepare_model

import casckpt

TOTAL = 100


def report(step, metrics):
    """Ray keeps metrics only with a checkpoint, and deletes those as it rotates. So it gets the step's number alone."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step").write_text(str(step))
        is_first = ray.train.get_context().get_world_rank() == 0
        ray.train.report({"step": step, **metrics}, ray.train.Checkpoint.from_directory(folder) if is_first else None)


def train(places):
    torch.manual_seed(0)
    model = prepare_model(torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 16)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + ray.train.get_context().get_world_rank())

    state = {"model": model, "optimizer": optimizer}
    with casckpt.Run(places["store"], keep=casckpt.Keep(last=3), remotes=[places["remote"]], every=25) as run:
        for step in range(run.resume(state) + 1, TOTAL + 1):
            batch = torch.randn(8, 16)
            loss = torch.nn.functional.mse_loss(model(batch), batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if run.due(step) or step == TOTAL:  # Also due on Ray's notice that a node is to be pre-empted.
                run.save(step, state, metrics={"loss": loss})
                report(step, {"loss": loss.item()})


if __name__ == "__main__":
    store, remote, results = sys.argv[1:]
    trainer = TorchTrainer(
        train,
        train_loop_config={"store": store, "remote": remote},
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=results,
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        ),
    )
    print("result:", trainer.fit().metrics)
