PYTHON ?= python3
BIN := .venv/bin
OLDEST_TRITON := .venv/oldest-triton
VERSION_ENVS ?= .venv/versions
UV := $(VERSION_ENVS)/uv/bin/uv

# Python compiles the few modules that get imported, once; pip would spend a minute on all of them.
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train quick test test-oldest test-newest lint bench

train: .venv/installed
	$(BIN)/python train.py $(ARGS)

# Every backend against float64, the blocks, and what releases promised.
QUICK := tests/functional/test_bad_input.py tests/functional/test_records.py tests/functional/test_results.py \
	tests/kernels/test_features.py tests/blocks/test_self_cross.py tests/integrations/test_swap.py tests/release

quick: lint
	$(BIN)/python -m pytest -n auto --dist loadgroup $(QUICK) $(ARGS)

# The huge tests need a GPU to themselves.
test: lint $(OLDEST_TRITON)
	OLDEST_TRITON=$(OLDEST_TRITON) $(BIN)/python -m pytest -n auto --dist loadgroup -m "not huge" $(ARGS)
	if command -v nvidia-smi > /dev/null; then $(BIN)/python -m pytest -m huge tests/kernels; fi

# The tests on the oldest versions that pyproject.toml declares, or on the newest that exist. Each takes about 7 GB.
test-oldest test-newest: test-%: $(VERSION_ENVS)/%/installed
	$(VERSION_ENVS)/$*/bin/python -m pytest -n auto --dist loadgroup -m "not huge" $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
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

# Only uv can resolve to the lowest versions. The floors are those that users install: test tools take any that fits.
$(VERSION_ENVS)/oldest/installed: RESOLUTION := lowest-direct
$(VERSION_ENVS)/newest/installed: RESOLUTION := highest
$(VERSION_ENVS)/oldest/installed $(VERSION_ENVS)/newest/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --seed --python $(PYTHON) $(@D)
	$(UV) pip compile --quiet --python $(@D) --resolution $(RESOLUTION) --extra train --extra bench $< -o $(@D)/pins.txt
	$(UV) pip install --quiet --python $(@D) --constraint $(@D)/pins.txt --editable ".[dev]"
	touch $@

$(VERSION_ENVS)/uv/bin/uv:
	$(PYTHON) -m venv $(VERSION_ENVS)/uv
	$(VERSION_ENVS)/uv/bin/python -m pip install --quiet uv
