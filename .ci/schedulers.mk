# The examples of docs/schedulers.md on the real systems. Each target needs Linux and root, and takes minutes.

SCHEDULER_PACKAGES := .venv/schedulers
ON_SCHEDULER := PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH=$(CURDIR):$(CURDIR)/$(SCHEDULER_PACKAGES)
# Ray and MLflow look for outside hosts, so they get a network of nothing but loopback. No daemon outlives it.
ISOLATED := unshare --net --uts --pid --kill-child --mount-proc \
    sh -c 'hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && "$$@"' -

.PHONY: test-slurm test-ray test-torchrun test-mlflow

test-slurm: $(SCHEDULER_PACKAGES)/done | /usr/sbin/slurmctld /usr/sbin/munged /usr/sbin/tc

test-ray test-mlflow: $(SCHEDULER_PACKAGES)/done | /usr/sbin/tc

test-slurm test-ray test-mlflow: test-%:
	$(ON_SCHEDULER) $(ISOLATED) $(BIN)/python -m pytest -q tests/schedulers/on_$*.py

# Its hosts have networks of their own.
test-torchrun: .venv/dev.done minio | /usr/sbin/tc
	$(ON_SCHEDULER) $(BIN)/python -m pytest -q tests/schedulers/on_torchrun.py

# In a folder of their own: Transformers and Lightning import them wherever they find them.
$(SCHEDULER_PACKAGES)/done: | .venv/dev.done
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) 'ray[train]==2.61.*' 'submitit==1.5.*' 'mlflow-skinny==3.*'
	touch $@

/usr/sbin/slurmctld /usr/sbin/munged:
	apt-get update --quiet && apt-get install --yes --quiet --no-install-recommends slurm-wlm munge

/usr/sbin/tc:
	apt-get update --quiet && apt-get install --yes --quiet iproute2
