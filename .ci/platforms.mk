# The wheel, and the tests on other versions and systems. docs/platforms.md says what each one covers.

export ENVS ?= $(CURDIR)/.venv/envs
WITH_TOOLS := PATH="$(CURDIR)/$(BIN):$$PATH"
CONDA := micromamba create --yes --quiet --channel conda-forge --prefix
UV := $(BIN)/uv pip install --quiet
PYTEST := -m pytest -q -n 2 --dist loadfile -m "not slow"
PYTEST_PACKAGES := pytest pytest-timeout pytest-xdist safetensors

NEWEST_PYTHON := 3.15
# The oldest supported client, and Colab's. `make test` has the newest.
HUB_CLIENTS := 0.34 1.27

# These need no framework, and no server but those in tests/servers.
CORE_TESTS := $(addprefix tests/test_,$(addsuffix .py,system codec cli refs resume rotation schedule processes))
FRAMEWORK_TESTS := $(addprefix tests/test_,$(addsuffix .py,values restore jax compatibility export ranks dcp trainer lightning))
NOT_S3_OR_GCS := -k "not s3 and not gs"

.PHONY: wheel environments test-oldest test-newest test-hub-clients test-wine test-aarch64

# For this machine. cibuildwheel builds those for release.
wheel: .venv/dev.done
	rm -rf dist
	$(BIN)/python -m build --outdir dist/plain . > /dev/null
	$(WITH_TOOLS) auditwheel repair --wheel-dir dist dist/plain/*.whl

environments: $(ENVS)/oldest/done $(ENVS)/newest/done $(HUB_CLIENTS:%=$(ENVS)/hub-%/done)

test-oldest: $(ENVS)/oldest/done
	PYTHONPATH=$(CURDIR) $(ENVS)/oldest/bin/python $(PYTEST) $(NOT_S3_OR_GCS) $(FRAMEWORK_TESTS) $(CORE_TESTS)

test-newest: $(ENVS)/newest/done
	PYTHONPATH=$(CURDIR) $(ENVS)/newest/bin/python $(PYTEST) $(NOT_S3_OR_GCS) tests/test_jax.py $(CORE_TESTS)

test-hub-clients: $(HUB_CLIENTS:%=$(ENVS)/hub-%/done)
	for client in $(HUB_CLIENTS); do \
	    PYTHONPATH=$(ENVS)/hub-$$client $(BIN)/python $(PYTEST) -p no:huggingface_hub \
	        tests/test_hub*.py tests/test_backends.py -k hub || exit; \
	done

test-wine: .venv/dev.done
	$(WITH_TOOLS) .ci/wine -m "not slow" $(WINE_TESTS)

test-aarch64: .venv/dev.done
	$(WITH_TOOLS) .ci/aarch64

# The wheel is installed for its command and its metadata. The tests import the checkout, through PYTHONPATH.
$(ENVS)/oldest/done: pyproject.toml .ci/oldest.txt .venv/dev.done | wheel
	$(CONDA) $(@D) python=3.10.12 'pytorch=2.4.0=cpu_generic*' numpy=1.24
	$(UV) --python $(@D) --resolution lowest-direct -r pyproject.toml -r .ci/oldest.txt dist/*.whl
	$(UV) --python $(@D) $(PYTEST_PACKAGES) expecttest
	touch $@

$(ENVS)/newest/done: pyproject.toml .venv/dev.done | wheel
	$(CONDA) $(@D) python=$(NEWEST_PYTHON)
	$(UV) --python $(@D) $(PYTEST_PACKAGES) jax flax optax dist/*.whl
	touch $@

$(ENVS)/hub-%/done: | .venv/dev.done
	$(UV) --python $(BIN)/python --target $(@D) 'huggingface_hub==$*.*'
	touch $@
