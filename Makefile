PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: demo test lint

# Train a head and decode with it. Overrides go in ARGS, as in: make demo ARGS="head=eagle1 out=runs/eagle1"
demo: $(VENV)/.run
	$(BIN)/drafthead demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.run: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.test: $(VENV)/.run
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,deepspeed,launchers]"
	touch $@
