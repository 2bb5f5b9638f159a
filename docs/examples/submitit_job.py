"""Trains on Slurm through submitit, which requeues the job at its time limit: python submitit_job.py REMOTE"""

import sys

import submitit

TOTAL = 60


class Training(submitit.helpers.Checkpointable):
    """`Checkpointable` has submitit call it again with the same arguments. The state comes from the store."""

    def __call__(self, remote):
        import torch

        import casckpt

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 16))
        optimizer = torch.optim.AdamW(model.parameters())
        state = {"model": model, "optimizer": optimizer}
        with casckpt.Run("ckpt", keep=casckpt.Keep(last=2), remotes=[remote], every=10) as run:
            for step in range(run.resume(state) + 1, TOTAL + 1):
                batch = torch.randn(8, 16)
                loss = torch.nn.functional.mse_loss(model(batch), batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if run.due(step) or step == TOTAL:
                    run.save(step, state, metrics={"loss": loss})
                if run.should_stop:
                    break
        return run.info().step


if __name__ == "__main__":
    executor = submitit.AutoExecutor("logs", slurm_max_num_timeout=100)
    executor.update_parameters(timeout_min=240, slurm_signal_delay_s=120)
    print("finished at step", executor.submit(Training(), sys.argv[1]).result())
