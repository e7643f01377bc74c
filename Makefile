# Every target sets up .venv by itself. On a GPU host, add EXTRAS=dev,cuda.
PYTHON ?= python3
EXTRAS ?= dev
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)
# Folders are listed too, so that removing a source also rebuilds the library.
NATIVE := kernels/build.toml $(shell find kernels/native)
PROTOCOL := service/fuseline_service/protocol
PEERS := .venv-peers
OPTIMUM := .venv-optimum
TRITON := .venv-triton
KSERVE := .venv-kserve
COHERE := .venv-cohere
TEXT_PEERS := .venv-text
LLAMA_CPP := build/llama
PYTEST := $(BIN)/python -m pytest
# A test that hangs for ten minutes ends the run, which then names it and shows its stack.
NO_HANGS := -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true --max-worker-restart 0
# Programs from conda-forge that the slow tests run.
TOOLS := build/tools
TOOL_PACKAGES := docker-compose=5.5.1 etcd=3.4.16 kubernetes-helm=4.2.0 kubernetes-server=1.34.3 \
	seaweedfs=4.18
TOOLS_INSTALLED := $(TOOLS)/.installed-$(firstword $(shell echo $(TOOL_PACKAGES) | cksum))

# Debian keeps nginx and debootstrap in /usr/sbin, which is not on a user's PATH.
export PATH := $(CURDIR)/$(TOOLS)/bin:$(PATH):/usr/sbin
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start many processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve demo test test-slow test-all test-image tools lint protocol zoo \
	bench bench-float bench-quantised bench-serving

serve: $(INSTALLED)
	$(BIN)/fuseline serve $(ARGS)

demo: $(INSTALLED)
	$(BIN)/python -m examples.demo

# The tests of one file share their servers and models, so a file stays on one core.
test: $(INSTALLED)
	$(PYTEST) $(NO_HANGS) -m "not slow and not exhaustive" -n auto --maxprocesses 8 \
		--dist loadfile $(ARGS)

test-slow: $(INSTALLED) tools
	$(PYTEST) $(NO_HANGS) -m "slow and not exhaustive" -n 2 --dist loadfile $(ARGS)
	PYTHON=$(BIN)/python tests/kernels/cpu/other_build.sh asan

test-all: test $(OPTIMUM)/.installed
	$(MAKE) test-slow
	$(OPTIMUM)/bin/python zoo/text.py build/zoo
	$(OPTIMUM)/bin/python zoo/decoders.py build/zoo
	$(PYTEST) -m exhaustive -n 2 $(ARGS)
	PYTHON=$(BIN)/python tests/kernels/cpu/other_build.sh neon

# Follows the Dockerfile in a clean Debian root under build/image. Needs root and debootstrap.
test-image: $(INSTALLED)
	$(PYTEST) --capture=no tests/deploy/image/rehearsal.py $(ARGS)

tools: $(TOOLS_INSTALLED) $(KSERVE)/.installed $(COHERE)/.installed

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for package in kernels planner service; do \
		$(BIN)/lint-imports --no-cache $$package/layers.toml || exit; done
	find benchmarks kernels tests \( -name '*.cpp' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run --Werror {} +

# Run this after changing a .proto file, and commit the result.
protocol: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc --proto_path=$(PROTOCOL) --include_imports \
		--descriptor_set_out=$(PROTOCOL)/descriptors.binpb health.proto inference.proto

# The zoo at its published sizes: about 5.6 GB. A file that is there is not exported again.
zoo: $(PEERS)/.installed $(OPTIMUM)/.installed
	$(PEERS)/bin/python zoo/export.py build/zoo \
		minilm vit smollm smollm_cache resnet50 mixtral preprocessed_resnet18
	$(OPTIMUM)/bin/python zoo/publish.py build/zoo
	$(OPTIMUM)/bin/python zoo/quantise.py build/zoo
	$(PEERS)/bin/python zoo/genai.py build/zoo

bench: bench-float bench-quantised

bench-float: $(INSTALLED) zoo
	$(BIN)/python -m benchmarks.cpu --peers $(PEERS)/bin/python $(ARGS)

bench-quantised: $(INSTALLED) zoo
	$(BIN)/python -m benchmarks.cpu --peers $(PEERS)/bin/python --quantised --report build/quantised.json
	$(BIN)/python -m benchmarks.cpu.int8 --peers $(PEERS)/bin/python

bench-serving: $(INSTALLED) $(TRITON)/.installed $(TEXT_PEERS)/.installed \
		$(LLAMA_CPP)/bin/llama-server build/zoo/minilm.dynamo.onnx $(PEERS)/.installed
	$(PEERS)/bin/python zoo/genai.py build/zoo
	$(BIN)/python -m benchmarks.serving --triton $(TRITON) $(ARGS)

build/zoo/minilm.dynamo.onnx:
	$(MAKE) $(PEERS)/.installed
	$(PEERS)/bin/python zoo/export.py build/zoo minilm

# They are Go programs, which need none of their packages' dependencies.
$(TOOLS_INSTALLED):
	@command -v micromamba >/dev/null || \
		{ echo "The slow tests get their programs with micromamba: install it."; exit 1; }
	rm -rf $(TOOLS)
	micromamba create --yes --quiet --no-deps --prefix "$(CURDIR)/$(TOOLS)" \
		--override-channels --channel conda-forge $(TOOL_PACKAGES)
	@touch $@

$(TRITON)/.installed: benchmarks/serving/requirements.txt
	$(PYTHON) -m venv $(TRITON)
	$(TRITON)/bin/python -m pip install --quiet --requirement $<
	@touch $@

$(TEXT_PEERS)/.installed: benchmarks/serving/text/requirements.txt
	$(PYTHON) -m venv $(TEXT_PEERS)
	$(TEXT_PEERS)/bin/python -m pip install --quiet --requirement $<
	@touch $@

$(LLAMA_CPP)/bin/llama-server:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(LLAMA_CPP)" \
		--override-channels --channel conda-forge 'llama.cpp=9222=cpu*'

$(KSERVE)/.installed: tests/service/http/v2/kserve_sdk/requirements.txt
	$(PYTHON) -m venv $(KSERVE)
	$(KSERVE)/bin/python -m pip install --quiet --no-compile --requirement $<
	@touch $@

$(COHERE)/.installed: tests/service/text/cohere_sdk/requirements.txt
	$(PYTHON) -m venv $(COHERE)
	$(COHERE)/bin/python -m pip install --quiet --no-compile --requirement $<
	@touch $@

$(OPTIMUM)/.installed: zoo/requirements.txt
	$(PYTHON) -m venv $(OPTIMUM)
	$(OPTIMUM)/bin/python -m pip install --quiet --requirement $<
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

# An editable install: Python changes need no step. The build tools are in the environment, so that
# build/editable stays valid, and a later install or wheel compiles only what has changed.
$(INSTALLED): pyproject.toml constraints.txt $(NATIVE) | $(BIN)/pip
	@echo "Installing Fuseline into $(VENV) and compiling its kernels. This takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt cmake ninja scikit-build-core
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-build-isolation \
		--config-settings build-dir=build/editable --editable ".[$(EXTRAS)]"
	@touch $@
