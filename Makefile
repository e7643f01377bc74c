# Every target sets up .venv by itself. On a GPU host, add EXTRAS=dev,cuda.
PYTHON ?= python3
EXTRAS ?= dev
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)
# Folders are listed too, so that removing a source also rebuilds the library.
NATIVE := kernels/build.toml $(shell find kernels/native)
PYTEST := $(BIN)/python -m pytest

export ORT_DISABLE_TELEMETRY := 1
# The tests start many processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve demo test test-slow test-all lint

serve: $(INSTALLED)
	$(BIN)/fuseline serve $(ARGS)

demo: $(INSTALLED)
	$(BIN)/python -m examples.demo

# The tests of one file share their servers and models, so a file stays on one core.
test: $(INSTALLED)
	$(PYTEST) -m "not slow" -n auto --maxprocesses 8 --dist loadfile $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow -n 2 --dist loadfile $(ARGS)

test-all: test
	$(MAKE) test-slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find kernels tests \( -name '*.cpp' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run --Werror {} +

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"Fuseline needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# An editable install: Python changes need no step. Where CMake is missing, pip fetches it.
$(INSTALLED): pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	@echo "Installing Fuseline into $(VENV) and compiling its kernels. This takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt \
		--config-settings build-dir=build/editable --editable ".[$(EXTRAS)]"
	@touch $@
