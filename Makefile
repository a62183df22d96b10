PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
comma := ,
# The CUDA extra that matches the driver, if there is one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/cuda\1/p')
# With no driver, the tests still compile CUDA kernels.
TEST_EXTRAS := test$(comma)$(or $(CUDA),nvrtc)

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2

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
