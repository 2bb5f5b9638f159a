# The wheel, and the tests on other versions and systems. docs/reference/platforms.md says what each one covers.

export ENVS ?= $(CURDIR)/.venv/envs
WITH_TOOLS := PATH="$(CURDIR)/$(BIN):$$PATH"
CONDA := micromamba create --yes --quiet --channel conda-forge --prefix
UV := $(BIN)/uv pip install --quiet
PYTEST := -m pytest -q -p no:cacheprovider -m "not slow"
PYTEST_PACKAGES := pytest pytest-timeout safetensors

NEWEST_PYTHON := 3.15
# flax 0.12.12 cannot be imported beside jax 0.12.2.
NEWEST_JAX := jax==0.12.1 flax==0.12.12 optax
# The oldest supported client, and Colab's. `make test` has the newest.
HUB_CLIENTS := 0.34 1.27

# run/resume stands for tests/run/test_resume.py.
test_files = $(foreach name,$(1),tests/$(subst /,/test_,$(name)).py)
CORE_TESTS := $(call test_files,base/system codec/codec codec/rounding store/refs run/resume store/rotation \
    run/schedule)
FRAMEWORK_TESTS := $(call test_files,state/values state/restore state/jax state/devices integrations/dcp \
    state/accelerate) \
    tests/distributed/test_ranks.py::test_dtensors_on_a_two_dimensional_mesh \
    tests/integrations/test_trainer.py::test_killed_and_resumed_on_an_empty_disk \
    tests/integrations/test_trainer.py::test_sigterm_saves_the_step_and_stops \
    tests/integrations/test_lightning.py::test_killed_and_resumed_on_an_empty_disk
NO_CLOUD := not s3 and not [gs and not hub_
NO_CLOUD_OR_TORCH := $(NO_CLOUD) and not torch_processes
KERNEL_TESTS := $(call test_files,codec/codec codec/frames codec/rounding codec/finiteness) \
    -k 'same_bytes or test_frames or advancing \
    or ((bit_pattern or extreme or unaligned or every_kind or checksums) and not numpy)'
WINE_TESTS := $(call test_files,base/system codec/codec codec/frames codec/rounding store/refs run/resume \
    store/rotation) tests/backends/test_hub.py::test_the_format_object_is_there_when_another_commit_beats_the_first

.PHONY: wheel environments test-oldest test-newest test-hub-clients test-wine test-aarch64

# For this machine. cibuildwheel builds those for release.
wheel: .venv/dev.done
	rm -rf dist
	$(BIN)/python -m build --outdir dist/plain . > /dev/null
	$(WITH_TOOLS) auditwheel repair --wheel-dir dist dist/plain/*.whl

environments: $(ENVS)/oldest/done $(ENVS)/newest/done $(HUB_CLIENTS:%=$(ENVS)/hub-%/done)

test-oldest: $(ENVS)/oldest/done
	PYTHONPATH=$(CURDIR) $(ENVS)/oldest/bin/python $(PYTEST) -k "$(NO_CLOUD)" $(FRAMEWORK_TESTS) $(CORE_TESTS)

test-newest: $(ENVS)/newest/done
	PYTHONPATH=$(CURDIR) $(ENVS)/newest/bin/python $(PYTEST) -k "$(NO_CLOUD_OR_TORCH)" tests/state/test_jax.py $(CORE_TESTS)

# The newest client is still installed, and its pytest plugin is not in the older ones.
test-hub-clients: $(HUB_CLIENTS:%=$(ENVS)/hub-%/done)
	for client in $(HUB_CLIENTS); do \
	    PYTHONPATH=$(ENVS)/hub-$$client:$(CURDIR) $(BIN)/python $(PYTEST) -p no:huggingface_hub -k hub \
	        $(call test_files,backends/hub backends/hub_process backends/backends backends/cloud_access) || exit; \
	done

# What is left out needs fork, or an S3 server, or is too slow under Wine.
test-wine: .venv/dev.done
	$(WITH_TOOLS) .ci/wine -m "not slow" -k "$(NO_CLOUD_OR_TORCH) and not (forked or would_drop or random_sessions)" \
	    $(WINE_TESTS)

test-aarch64: .venv/dev.done
	$(WITH_TOOLS) .ci/aarch64 $(KERNEL_TESTS)

# The wheel brings the command and the requirements. The tests import the checkout, through PYTHONPATH.
$(ENVS)/oldest/done: pyproject.toml .ci/oldest.txt .venv/dev.done | wheel
	$(CONDA) $(@D) python=3.10.12 'pytorch=2.4.0=cpu_generic*' numpy=1.24
	$(UV) --python $(@D) --resolution lowest-direct -r pyproject.toml -r .ci/oldest.txt dist/*.whl
	$(UV) --python $(@D) $(PYTEST_PACKAGES) expecttest
	$(@D)/bin/python -I .ci/extensions.py
	$(@D)/bin/python -I .ci/readme_example.py
	touch $@

$(ENVS)/newest/done: pyproject.toml .venv/dev.done | wheel
	$(CONDA) $(@D) python=$(NEWEST_PYTHON)
	$(UV) --python $(@D) $(PYTEST_PACKAGES) $(NEWEST_JAX) dist/*.whl
	$(@D)/bin/python -I .ci/extensions.py
	touch $@

$(ENVS)/hub-%/done: | .venv/dev.done
	$(UV) --python $(BIN)/python --target $(@D) 'huggingface_hub==$*.*'
	touch $@
