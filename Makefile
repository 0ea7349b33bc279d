# Each target installs what it needs into a virtual environment of its own making.

PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
# Pairs of TensorFlow and Keras releases. Keras 3.12 is the oldest that TensorFlow 2.22 accepts.
VERSIONS ?= 2.20-3.12 2.21-3 2.22-3

BIN := $(VENV)/bin
# Tests of faults mostly wait, so four processes keep two cores busy.
PYTEST := -m pytest -n 4 $(PYTEST_ARGS)

# Hundreds of workers start, and each would compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs fuzz test-sharded test-models test lint test-stand-in test-gpu test-versions

demo: $(VENV)/.has-examples
	$(BIN)/tfdist run -n 2 examples/digits.py

test: $(VENV)/.has-dev
	$(BIN)/python $(PYTEST)

PROGRAMS ?= 2000
SEED ?= 1
fuzz: $(VENV)/.has-dev
	TFDIST_TEST_PROGRAMS=$(PROGRAMS) TFDIST_TEST_SEED=$(SEED) $(BIN)/python -m pytest -n 2 \
	  --dist load --timeout 0 tests/partitioning/test_generated_programs.py

test-sharded: $(VENV)/.has-dev
	TFDIST_TEST_OPTIONS=shard_weights TFDIST_SHARD_FROM=0 $(BIN)/python $(PYTEST) \
	  tests/test_cases.py tests/partitioning/test_generated_programs.py

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build

# KerasHub does not import on Keras 3.16, so it gets an older one beside the environment's.
test-models: $(VENV)/.has-dev
	$(BIN)/pip install -q --upgrade --target $(VENV)-models --no-deps 'keras==3.15.*' keras-hub
	$(BIN)/pip install -q huggingface_hub kagglehub regex safetensors sentencepiece tokenizers
	PYTHONPATH=$(VENV)-models $(BIN)/python -m pytest -s --timeout 0 tests/models/compare_models.py

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The stand-in GPU is built on first use, which needs g++, and is kept in the environment.
test-stand-in: $(VENV)/.has-dev
	TFDIST_TEST_GPU=stand-in $(BIN)/python $(PYTEST) $(if $(PYTEST_ARGS),,tests/gpu)

test-gpu: $(VENV)/.has-dev
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pip install -q 'tensorflow[and-cuda]'; fi
	TFDIST_TEST_GPU=1 $(BIN)/python $(PYTEST) -rs

# Goes on after a failure, so that one run shows the whole range that passes.
test-versions:
	@failed=; for pair in $(VERSIONS); do \
	  venv=.venv-$$pair; tensorflow=$${pair%-*}; keras=$${pair#*-}; \
	  echo "== TensorFlow $$tensorflow.*, Keras $$keras.*"; \
	  $(PYTHON) -m venv $$venv \
	    && $$venv/bin/pip install -q --upgrade -e '.[mpich,examples,dev]' \
	      "tensorflow==$$tensorflow.*" "keras==$$keras.*" \
	    && $$venv/bin/python $(PYTEST) \
	    || failed="$$failed $$pair"; \
	done; \
	if [ -n "$$failed" ]; then echo "Failed:$$failed"; exit 1; fi

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-examples: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[mpich,examples]'
	touch $@

$(VENV)/.has-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e '.[mpich,examples,dev]'
	touch $@
