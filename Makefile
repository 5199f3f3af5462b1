PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: run test test-deep lint bench bench-pytest asv gate

run: $(READY)
	$(BIN)/truestep run $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-deep: test
	$(BIN)/truestep selftest
	$(BIN)/truestep verify --thorough

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/truestep bench $(ARGS)

bench-pytest: $(READY)
	$(BIN)/pytest --pyargs truestep.bench.pytest_suite $(ARGS)

BASE ?= HEAD~1
asv: $(READY)
	$(BIN)/asv machine --yes
	$(BIN)/asv continuous $(ARGS) $(BASE) HEAD

BENCH ?= ^step.Step.*many-small
gate: $(READY)
	$(BIN)/truestep gate --bench '$(BENCH)' $(ARGS) $(BASE)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
