PYTHON ?= python3
BIN := .venv/bin
OLDEST_TRITON := .venv/oldest-triton

# Python compiles the few modules that get imported, once; pip would spend a minute on all of them.
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint bench

train: .venv/installed
	$(BIN)/python train.py $(ARGS)

# The huge tests need a GPU to themselves.
test: lint $(OLDEST_TRITON)
	OLDEST_TRITON=$(OLDEST_TRITON) $(BIN)/python -m pytest -n auto --dist loadgroup -m "not huge" $(ARGS)
	if command -v nvidia-smi > /dev/null; then $(BIN)/python -m pytest -m huge tests/kernels; fi

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fa_modules

bench: .venv/installed
	$(BIN)/python -m fa_modules.bench $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable ".[dev]"
	touch $@

# Gluon's names move between versions, so the tests also compile the kernels with the oldest that we support.
$(OLDEST_TRITON): | .venv/installed
	mkdir -p $@
	if [ "$$(uname)" = Linux ]; then $(PIP_INSTALL) --no-deps --target $@ triton==3.6.0; fi
