PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BACKEND ?= jax
BACKENDS := tensorflow jax torch
OLDEST_KERAS := 3.10.0
PYTEST := $(BIN)/python -m pytest -q
# Python compiles the modules that we import, once; pip would spend minutes on all of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint quick test-core test-system test-oldest test-without-tensorflow \
	benchmark benchmark-diagnosis $(BACKENDS:%=test-%)

demo: $(VENV)/.demo
	$(BIN)/keras-activations demo

# Two at a time, the longest first.
test: $(VENV)/.dev
	$(MAKE) --no-print-directory -k -j2 -Otarget test-system $(BACKENDS:%=test-%) test-core lint

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# One backend, without XLA: make quick BACKEND=torch
quick: $(VENV)/.dev
	KERAS_BACKEND=$(BACKEND) $(PYTEST) tests/fit -x -k "not xla and not 2000"

$(BACKENDS:%=test-%): test-%: $(VENV)/.dev
	KERAS_BACKEND=$* $(PYTEST) tests/fit

test-core test-system: test-%: $(VENV)/.dev
	KERAS_BACKEND=jax $(PYTEST) tests/$*

test-oldest: $(VENV)/.dev
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/oldest keras==$(OLDEST_KERAS)
	PYTHONPATH=$(abspath $(VENV))/oldest $(MAKE) --no-print-directory -k -j2 -Otarget $(BACKENDS:%=test-%)

# The install line in docs/support.md, in an environment of its own.
test-without-tensorflow:
	$(PYTHON) -m venv --clear $(VENV)-lean
	$(VENV)-lean/bin/pip install -q keras tensorboard numpy google-crc32c scikit-learn jax torch==2.13.0
	$(VENV)-lean/bin/pip install -q --no-deps .
	for backend in jax torch; do \
		$(VENV)-lean/bin/keras-activations demo --backend $$backend --log-dir $(VENV)-lean/$$backend || exit; \
	done

benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/overhead.py $(ARGS)

benchmark-diagnosis: $(VENV)/.dev
	KERAS_BACKEND=$(BACKEND) $(BIN)/python benchmarks/diagnosis.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e ".[demo,fast]"
	touch $@

# A recent pip installs these in two thirds of the time.
$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install -qq --upgrade pip
	$(BIN)/pip install -qq --no-compile -e ".[dev,demo,fast,jax,torch,report,wandb,mlflow]"
	touch $@
