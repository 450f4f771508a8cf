# Each target sets up its own virtual environment first. The package itself does not pin torch.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
# `make test benchmark DEVICE=cuda` checks the code for GPUs on a real one.
DEVICE ?= cpu

.PHONY: demo test lint benchmark test-oldest

demo: $(VENV)/.demo
	$(BIN)/python examples/resnet.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup --device $(DEVICE)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.speed --device $(DEVICE)

# The lower bounds in pyproject.toml. Needs Python 3.10 or 3.11.
test-oldest:
	PIP_CONSTRAINT=$(CURDIR)/constraints-oldest.txt $(MAKE) test VENV=.venv-oldest TORCH=torch

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	touch $@

$(VENV)/.demo: pyproject.toml $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable . scikit-learn
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
