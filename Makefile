PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
comma := ,
# The CUDA extra that matches the driver, if there is one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/cuda\1/p')
# With no driver, the tests still compile CUDA kernels.
TEST_EXTRAS := test$(comma)$(or $(CUDA),nvrtc)

LOWEST := .venv-lowest
LOWEST_EXTRAS ?= test,cuda12

.PHONY: demo test test-lowest lint

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

# Where Python is told to write no bytecode, each process that a test starts would compile the package again.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q autotune templates
	$(BIN)/python -m pytest -n 2

# With each dependency at its lower bound in pyproject.toml.
test-lowest:
	test -x $(LOWEST)/bin/uv || { $(PYTHON) -m venv $(LOWEST) && $(LOWEST)/bin/pip install -q uv; }
	$(LOWEST)/bin/uv pip install -q --compile-bytecode --python $(LOWEST) --resolution lowest-direct --upgrade -e '.[$(LOWEST_EXTRAS)]'
	$(LOWEST)/bin/python -m compileall -q autotune templates
	$(LOWEST)/bin/python -m pytest $(or $(TESTS),-n 2)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.$(if $(CUDA),[$(CUDA)])'
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/pip install -q -e '.[$(TEST_EXTRAS)]'
	touch $@

$(VENV)/.lint: $(VENV)/.base
	$(BIN)/pip install -q -e '.[lint]'
	touch $@
