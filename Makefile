# Every target sets up .venv by itself. On a GPU host, add EXTRAS=dev,cuda.
PYTHON ?= python3
EXTRAS ?= dev
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)
# Folders are listed too, so that removing a source also rebuilds the library.
NATIVE := kernels/build.toml $(shell find kernels/native)
PEERS := .venv-peers
TRITON := .venv-triton
PYTEST := $(BIN)/python -m pytest

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start many processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve demo test test-slow test-all lint zoo bench bench-serving

serve: $(INSTALLED)
	$(BIN)/fuseline serve $(ARGS)

demo: $(INSTALLED)
	$(BIN)/python -m examples.demo

# The tests of one file share their servers and models, so a file stays on one core.
test: $(INSTALLED)
	$(PYTEST) -m "not slow" -n auto --maxprocesses 8 --dist loadfile $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow -n 2 --dist loadfile $(ARGS)
	PYTHON=$(BIN)/python tests/kernels/cpu/other_build.sh asan
	PYTHON=$(BIN)/python tests/kernels/cpu/other_build.sh neon

test-all: test
	$(MAKE) test-slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find benchmarks kernels tests \( -name '*.cpp' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run --Werror {} +

# The zoo at its published sizes: about 3.5 GB. A file that is there is not exported again.
zoo: $(PEERS)/.installed
	$(PEERS)/bin/python zoo/export.py build/zoo \
		minilm vit smollm smollm_cache resnet50 mixtral preprocessed_resnet18

bench: $(INSTALLED) zoo
	$(BIN)/python -m benchmarks.cpu --peers $(PEERS)/bin/python $(ARGS)

bench-serving: $(INSTALLED) $(TRITON)/.installed build/zoo/minilm.dynamo.onnx
	$(BIN)/python -m benchmarks.serving --triton $(TRITON) $(ARGS)

build/zoo/minilm.dynamo.onnx:
	$(MAKE) $(PEERS)/.installed
	$(PEERS)/bin/python zoo/export.py build/zoo minilm

$(TRITON)/.installed: benchmarks/serving/requirements.txt
	$(PYTHON) -m venv $(TRITON)
	$(TRITON)/bin/python -m pip install --quiet --requirement $<
	@touch $@

$(PEERS)/.installed: benchmarks/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	$(PEERS)/bin/python -m pip uninstall --quiet --yes openvino-telemetry
	@touch $@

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
