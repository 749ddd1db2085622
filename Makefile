PYTHON ?= python3
BIN := .venv/bin
KIT := build/gpu-kit
CHECKER = $(or $(wildcard $(BIN)/python),$(PYTHON))

.PHONY: run test lint setup lock gpu-kit gpu-check

run: setup
	$(BIN)/longctx run

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# With a network, and the Python version of the GPU machine: all that gpu-check needs besides torch, transformers and
# Accelerate.
gpu-kit:
	$(PYTHON) -m pip install --quiet --upgrade --target $(KIT) --constraint constraints.txt pydantic pytest hypothesis deap typer psutil
	$(PYTHON) -m pip install --quiet --upgrade --target $(KIT) --constraint constraints.txt --no-deps pyarrow bitsandbytes

# It installs nothing and needs no network. The kit goes last on the path, so the machine's own packages win.
gpu-check:
	HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR):$$($(CHECKER) -c 'import site; print(*site.getsitepackages(), sep=":")'):$(CURDIR)/$(KIT) \
	  $(CHECKER) benchmarks/gpu_check.py --out gpu-check.json

setup: .venv/.installed

# Byte-compiling is most of an install, and pip does it on one core. As under pip, a file for a later Python is no error.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j0 -x 'site-packages/.*/tests/' .venv/lib || true
	touch $@

# Pin what is installed now. The local part of torch's version is left out, so that any build of it satisfies the pin.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
