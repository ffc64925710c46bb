PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test test-slow test-extras lint bench reference gpu-check gpu-test

train: $(VENV)/.run
	$(BIN)/python scripts/train_cartpole.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m "not slow" --ignore tests/extras $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m slow --ignore tests/extras $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.run
	$(BIN)/python -m pip install --quiet --editable '.[box2d]'
	$(BIN)/python scripts/benchmark.py $(ARGS)

test-extras: $(VENV)/.all
	$(BIN)/python -m pytest -n 2 tests/extras $(ARGS)

reference: $(VENV)/.run
	$(BIN)/python scripts/write_reference.py

# Needs no GPU, but downloads CUDA's compiler: about 4 GB.
gpu-check: .bench/cuda/.run
	.bench/cuda/bin/python scripts/gpu_check.py

gpu-test: .bench/cuda/.run
	.bench/cuda/bin/python -m pytest -n auto --maxprocesses 8 --ignore tests/extras $(ARGS)
	.bench/cuda/bin/python scripts/gpu_bench.py

.bench/cuda/.run: pyproject.toml
	$(PYTHON) -m venv .bench/cuda
	.bench/cuda/bin/python -m pip install --quiet --editable '.[cuda,dev]'
	touch $@

$(VENV)/.all: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable '.[all]'
	touch $@

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
