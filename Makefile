# Needs only Python 3.15 or newer. Everything is installed into .venv/ and .tools/.

PYTHON ?= $(shell for name in python3 python3.15; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
WORKERS ?= 2

.PHONY: demo test lint tools bench

demo: .venv/.base
	$(BIN)/coldfold demo

test: lint tools
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --durations 10 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tools: .venv/.dev
	$(BIN)/python -m tests.servers.tools

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(or $(PYTHON),$(error Coldfold needs Python 3.15 or newer: install it, or pass PYTHON=/path/to/python)) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.base
