PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: run test test-deep test-model lint bench bench-pytest asv gate gpu-check

run: $(READY)
	$(BIN)/truestep run $(ARGS)

# As in verify's workers: waiting threads do not spin, and glibc keeps the memory of freed arrays.
test test-deep: export OMP_WAIT_POLICY = passive
test test-deep: export MALLOC_MMAP_THRESHOLD_ = 33554432
test test-deep: export MALLOC_TRIM_THRESHOLD_ = 134217728

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-deep: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m '' $(ARGS)
	$(BIN)/truestep selftest
	$(BIN)/truestep verify --thorough

test-model: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt transformers
	TRUESTEP_TEST_MODEL=1 $(BIN)/pytest --capture no tests/impl/optim/test_fine_tuning.py \
		tests/impl/static/test_transformers.py $(ARGS)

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

BENCH ?= ^step.Step.*many-small|^situations.Step|^newer.*time_step.*many-small.*cpu
gate: $(READY)
	$(BIN)/truestep gate --bench '$(BENCH)' $(ARGS) $(BASE)

# Runs on the machine's own Python and torch, and installs nothing. With no STAGE, it runs them all.
DEVICE ?= cuda
GPU_OUT ?= truestep-out/gpu
gpu-check:
	PYTHONPATH=src:tools$${PYTHONPATH:+:$$PYTHONPATH} TRUESTEP_CACHE_DIR=$${TRUESTEP_CACHE_DIR:-truestep-out/kernels} \
		$(PYTHON) -m gpu_check $(STAGE) --device $(DEVICE) --out '$(GPU_OUT)' $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,fbgemm,lightning]'
	touch $@
