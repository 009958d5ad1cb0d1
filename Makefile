PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo test-agents soak schema

$(BIN)/loom: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "loom needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(BIN)/pytest: $(BIN)/loom
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

test: lint
	$(BIN)/pytest -q -n auto

lint: $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(BIN)/loom
	@PATH="$(CURDIR)/$(BIN):$$PATH" bash examples/demo/run.sh

# Installs pinned copies of the real agent CLIs, and runs them against a scripted model. Linux only.
test-agents: $(BIN)/pytest
	LAB_PATH="$(CURDIR)/$(BIN)" tests/real_clis/with-real-clis $(BIN)/pytest -q -o addopts=--import-mode=importlib tests/real_clis

soak: $(BIN)/pytest
	SOAK_KILLS=200 $(BIN)/pytest -q -n auto tests/e2e/test_soak.py

schema: $(BIN)/loom
	$(BIN)/loom schema > schema/loomfile.schema.json
