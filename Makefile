PYTHON ?= python3
VENV ?= .venv
HARDWARE_VENV ?= .venv-hardware
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PLATFORM ?= cpu

.PHONY: install run test lint test-platform test-wheels test-hardware

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

run: install
	$(BIN)/polyport chat $(MODEL) --prompt "What is the capital of France?"

test: install
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One platform against its vendor's stand-ins.
test-platform: install
	$(BIN)/pytest -q -n auto --maxprocesses 8 --platform $(PLATFORM)

# Our calls against the vendors' real packages, which are large downloads.
test-wheels: install
	$(BIN)/pytest -q -m wheels

# A real chip. Its vendor's torch and libraries must already be installed for $(PYTHON).
test-hardware:
	$(PYTHON) -m venv --system-site-packages $(HARDWARE_VENV)
	$(HARDWARE_VENV)/bin/pip install --quiet --editable . hypothesis pytest
	$(HARDWARE_VENV)/bin/polyport conformance --device $(PLATFORM)
	$(HARDWARE_VENV)/bin/pytest -q tests/models/test_on_device.py --device $(PLATFORM)
