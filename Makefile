# The version in .python-version is preferred, because the `cluster` extra installs only there.
PREFERRED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PREFERRED_PYTHON) -c '' 2>/dev/null && echo $(PREFERRED_PYTHON) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
# Programs in the sandbox cannot cache bytecode, so it is compiled once here.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV) --constraint constraints.txt --editable
VERSION_ERROR := latentcode needs Python 3.14 or later, but $(PYTHON) is %d.%d. Name a newer one: make PYTHON=PATH

.PHONY: demo test lint

demo: $(VENV)/ready
	$(BIN)/latentcode demo

test: $(VENV)/ready-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "$(VERSION_ERROR)" % sys.version_info[:2])'
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	touch $@

$(VENV)/ready: $(BIN)/uv pyproject.toml constraints.txt
	@echo "Installing latentcode into $(VENV). PyTorch is a large download: up to 3 GB on Linux."
	$(INSTALL) .
	touch $@

$(VENV)/ready-dev: $(VENV)/ready
	$(INSTALL) ".[dev]"
	touch $@
