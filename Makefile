PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint setup lock

run: setup
	$(BIN)/longctx run

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Pin what is installed now. The local part of torch's version is left out, so that any build of it satisfies the pin.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
