PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
WHEELS_ARCH ?= $(shell uname -m)
WHEELS_PLATFORMS = $(foreach tag,manylinux_2_28 manylinux2014,--platform $(tag)_$(WHEELS_ARCH))

# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-torch test-gpu wheels lint

demo: .venv/installed
	$(BIN)/ddpsim demo

test: lint
	$(BIN)/pytest -m "not slow"

test-all: lint .venv/installed-all
	$(BIN)/pytest

# The same tests on another torch, such as `make test-torch TORCH=2.9.1`.
test-torch:
	test -x .venv-$(TORCH)/bin/python || $(PYTHON) -m venv .venv-$(TORCH)
	grep -v '^torch==' requirements/test.txt >.venv-$(TORCH)/requirements.txt
	.venv-$(TORCH)/bin/python -m pip install --quiet torch==$(TORCH) -r .venv-$(TORCH)/requirements.txt -e .
	.venv-$(TORCH)/bin/pytest -m "not slow"

# Every test that needs a GPU, with the torch that the machine has. It uses no network.
test-gpu:
	$(GPU_PYTHON) scripts/run_gpu_tests.py

# What test-gpu needs beside torch, for this machine or for another, such as `make wheels WHEELS_PYTHON=3.12`.
wheels:
	$(PYTHON) -m pip download --quiet --only-binary=:all: --dest wheels -r requirements/test-gpu.txt \
		$(if $(WHEELS_PYTHON),--python-version $(WHEELS_PYTHON) $(WHEELS_PLATFORMS))

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml requirements/test.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements/test.txt -e .
	touch $@

.venv/installed-all: .venv/installed requirements/test-all.txt
	$(BIN)/python -m pip install --quiet -r requirements/test-all.txt
	touch $@
