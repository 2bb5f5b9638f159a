PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
# Pinned for development only: users bring their own.
TORCH := torch==2.13.0
BUILT_FROM := pyproject.toml $(wildcard casckpt/_codec/*.[ch])

.PHONY: demo test test-slow test-deepspeed test-trainers lint bench gpu minio

demo: .venv/demo.done
	$(BIN)/python docs/examples/demo.py

test: .venv/dev.done
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: .venv/dev.done
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m slow

test-deepspeed: .venv/deepspeed/done minio
	PYTHONPATH=.venv/deepspeed $(BIN)/python -m pytest -q tests/distributed/test_shards.py tests/distributed/test_hosts.py -k deepspeed

test-trainers: .venv/trainers/done
	CASCKPT_REAL_TRAINERS=1 PYTHONPATH=$(CURDIR)/.venv/trainers $(BIN)/python -m pytest -q -n 2 tests/watch/test_real_trainers.py

# Without their dependencies, which would bring another build of torch.
.venv/trainers/done: | .venv/dev.done
	$(INSTALL) --upgrade --no-deps --target $(@D) stable-baselines3 gymnasium cloudpickle farama-notifications timm pillow
	touch $@

# In a folder of its own: wherever Accelerate and Transformers find it they import it, which slows every test.
.venv/deepspeed/done: | .venv/dev.done
	$(INSTALL) --upgrade --no-deps --no-build-isolation --target $(@D) 'deepspeed==0.20.*' einops hjson py-cpuinfo
	touch $@

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --cache-dir .mypy_cache/macos --follow-imports skip --platform darwin casckpt/_base/system
	$(BIN)/mypy --cache-dir .mypy_cache/windows --follow-imports skip --platform win32 casckpt/_base/system

bench: .venv/bench.done minio
	$(BIN)/python -m bench $(PARTS)

# It installs nothing, so that it needs no network and keeps your CUDA build of torch.
gpu:
	$(PYTHON) -m bench.gpu

# With it, the S3 tests run on MinIO in place of moto.
minio: .venv/minio/bin/minio

.venv/minio/bin/minio: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/minio --channel conda-forge minio-server

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: $(BUILT_FROM) | $(BIN)/python
	$(INSTALL) $(TORCH) --editable .
	touch $@

.venv/dev.done: $(BUILT_FROM) | $(BIN)/python
	$(INSTALL) $(TORCH) --editable '.[dev]'
	touch $@

.venv/bench.done: $(BUILT_FROM) | $(BIN)/python
	$(INSTALL) $(TORCH) --editable '.[dev,bench]'
	touch $@

include .ci/platforms.mk
include .ci/vllm.mk
include .ci/storage.mk
include .ci/schedulers.mk
