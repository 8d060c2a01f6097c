PYTHON ?= python3
BIN := .venv/bin
# pip compiles nothing ahead, so Python must be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-long lint docs

demo: .venv/ready
	$(BIN)/python launch/run.py --config=configs/demo.py

test: .venv/ready
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

test-all: .venv/extras
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m "not long"

test-long: .venv/ready
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(BIN)/pytest -m long

docs: .venv/extras
	$(BIN)/python -m zensical build --clean

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv/extras: .venv/ready
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[docs,export,torch,wandb]"
	touch $@
