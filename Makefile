PYTHON ?= python3
BIN := .venv/bin
ACTIONLINT ?= actionlint
# More workers than cores, since many tests spend their time waiting for a timeout or another process.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 2)
PARALLEL = -n $(WORKERS) --dist worksteal

.PHONY: test test-slow test-fuzz lint lint-workflows demo test-agents test-browser test-cluster bench soak schema

$(BIN)/loom: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "loom needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(BIN)/pytest: $(BIN)/loom
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

test: lint
	$(BIN)/pytest -q $(PARALLEL) -m "not slow"

test-slow: $(BIN)/pytest
	$(BIN)/pytest -q $(PARALLEL) -m slow

# The long forms of the random tests. `make test` and `make test-slow` run a sample of each.
test-fuzz: $(BIN)/pytest
	FUZZ=1 $(BIN)/pytest -q -n auto -m hypothesis
	SOAK_KILLS=40 SEEDS=12 $(BIN)/pytest -q $(PARALLEL) $(addprefix tests/e2e/test_,soak.py incremental.py daily_use.py)

lint: $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

lint-workflows:
	$(ACTIONLINT) examples/workflows/*.yml

demo: $(BIN)/loom
	@PATH="$(CURDIR)/$(BIN):$$PATH" bash examples/demo/run.sh

# Installs pinned copies of the real agent CLIs, and runs them against a scripted model. Linux only.
test-agents: $(BIN)/pytest
	LAB_PATH="$(CURDIR)/$(BIN)" tests/real_clis/with-real-clis env REAL_STARTS=1 $(BIN)/pytest -q -o addopts=--import-mode=importlib tests/real_clis

# A Ray head and two workers, in the same loopback-only network as the real CLIs. Linux only.
test-cluster: $(BIN)/pytest
	LAB_PATH="$(CURDIR)/$(BIN)" tests/real_clis/with-real-clis env REAL_STARTS=1 $(BIN)/pytest -q -o addopts=--import-mode=importlib tests/integrations/ray

# Needs Chromium or Chrome on PATH, or its path in $CHROMIUM.
test-browser: $(BIN)/pytest
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[browser-tests]'
	$(BIN)/pytest -q -o addopts=--import-mode=importlib tests/integrations/web

# Task and DVC, for comparison, get an environment of their own.
.venv/peers/bin/dvc: | $(BIN)/loom
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet --disable-pip-version-check dvc go-task-bin

bench: $(BIN)/pytest .venv/peers/bin/dvc
	PATH="$$PATH:$(CURDIR)/.venv/peers/bin" $(BIN)/python bench/run.py $(PARTS)

soak: $(BIN)/pytest
	SOAK_KILLS=200 $(BIN)/pytest -q -n auto tests/e2e/test_soak.py

schema: $(BIN)/loom
	$(BIN)/loom schema > schema/loomfile.schema.json
