MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARGS ?=
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet
BUILDING_PIP := PATH="$(abspath $(BIN)):$$PATH" python -m pip --disable-pip-version-check --quiet
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo yes)
# The tests' second reference. Without micromamba, the tests that need it look on PATH, or skip.
LLAMA := $(if $(shell command -v micromamba),$(VENV)/llama.cpp/bin/llama-quantize)
# Other programs that tests run, likewise. The name changes with the list, so that it is installed.
TOOLS := grpcurl nginx docker-compose kustomize $(if $(filter Linux,$(shell uname)),bubblewrap)
TOOLS_STAMP := $(if $(LLAMA),$(VENV)/tools/.$(firstword $(shell echo '$(TOOLS)' | cksum)))
CONDA = micromamba create --yes --quiet --override-channels --channel conda-forge \
	--prefix "$(abspath $(VENV))/$(1)"
# A newer llama.cpp, for the sparse indexer. It compiles for minutes, so only test-full makes it.
PEER := llama-cpp-python==0.3.38
PEER_STAMP := $(VENV)/peer/.$(subst ==,-,$(PEER))
# Coding agents, and a Node.js that is new enough for them. Likewise.
AGENTS_STAMP := $(if $(LLAMA),$(VENV)/agents/.$(firstword $(shell cat tests/agents/package.json \
	tests/agents/requirements.txt | cksum)))
# Only there can the images be built and tested.
IS_DEBIAN_ROOT = $(and $(filter 0,$(shell id -u)),$(shell command -v apt-get))
CPP := $(shell find kernels tests -name '*.h' -o -name '*.cpp')
PROTOC = PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	protos/moesplit/v1/*.proto
# Installs an extra's requirements without building the package again.
EXTRA = $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$(1)"], sep="\n")' \
	> $(VENV)/$(1).txt && $(PIP) -r $(VENV)/$(1).txt

.PHONY: serve build wheel test test-full test-gpu build-test-gpu lint format stubs clean prerequisites
.DEFAULT_GOAL := build
.NOTPARALLEL:

serve: build
	@exec $(BIN)/moesplit serve "$(MODEL)" $(ARGS)

build: $(VENV)/.built $(if $(GPU),$(VENV)/.gpu)

# In the environment of `build`, so that nothing is compiled again.
wheel: $(VENV)/.built
	@rm -f dist/*.whl
	@$(BUILDING_PIP) wheel --no-build-isolation --no-deps --wheel-dir dist .
	@ls dist/*.whl

test: $(VENV)/.test $(LLAMA) $(TOOLS_STAMP)
	$(BIN)/pytest -n 2 $(ARGS)

test-full: $(VENV)/.test $(LLAMA) $(TOOLS_STAMP) $(PEER_STAMP) $(AGENTS_STAMP)
	$(if $(IS_DEBIAN_ROOT),@sh scripts/debian-programs.sh buildah debootstrap)
	$(BIN)/pytest -n 2 -m '' $(ARGS)

test-gpu: TORCH_DEVICE ?= cuda:0
test-gpu: RESULTS ?= build/gpu-results
test-gpu: build-test-gpu
	@test -n "$(GPU)" || { echo "make test-gpu needs an NVIDIA GPU, and nvidia-smi lists none."; exit 1; }
	$(BIN)/python -m benchmarks.gpu.suite --device $(TORCH_DEVICE) --results "$(RESULTS)" $(ARGS)

# All that test-gpu needs the network for.
build-test-gpu: build $(if $(GPU),$(VENV)/.gpu-test)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	@rm -rf build/stubs && mkdir -p build/stubs && $(call PROTOC,build/stubs)
	@diff -rq -x __init__.py -x __pycache__ build/stubs/moesplit/v1 moesplit/v1 || \
		{ echo "The stubs do not match the protos. Run: make stubs"; exit 1; }

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP)

stubs: $(VENV)/.lint
	@$(call PROTOC,.)

clean:
	rm -rf build dist $(VENV)

prerequisites:
	@PYTHON="$(PYTHON)" sh scripts/prerequisites.sh

$(BIN)/pip: | prerequisites
	$(PYTHON) -m venv $(VENV)

# Without build isolation the compiler's paths stay the same, so later builds are incremental.
$(VENV)/.built: pyproject.toml kernels/CMakeLists.txt $(filter kernels/%,$(CPP)) | $(BIN)/pip
	@echo "Installing into $(VENV) and compiling the kernels. The first time takes a few minutes."
	@$(PIP) 'scikit-build-core>=1.0,<2' 'nanobind>=3.0,<4' cmake ninja
	@$(BUILDING_PIP) install --no-build-isolation --editable .
	@touch $@

$(VENV)/.gpu: pyproject.toml | $(VENV)/.built
	@echo "Installing the gpu extra, since there is an NVIDIA GPU."
	@$(call EXTRA,gpu)
	@touch $@

# With the gpu extra's torch, since the one that TORCH names may be built for the CPU alone.
$(VENV)/.gpu-test: pyproject.toml | $(VENV)/.gpu
	@test $(VENV)/.test -nt pyproject.toml || { echo "Installing the test tools."; $(call EXTRA,test); }
	@touch $@

# The name changes with TORCH, so that another value is installed.
TORCH_STAMP := $(VENV)/.torch-$(firstword $(shell echo '$(TORCH)' | cksum))
$(TORCH_STAMP): | $(VENV)/.built
	$(PIP) $(foreach word,$(TORCH),'$(word)')
	@rm -f $(VENV)/.torch-* && touch $@

$(VENV)/.test: pyproject.toml $(TORCH_STAMP) | $(VENV)/.built
	@echo "Installing the test tools."
	@$(call EXTRA,test)
	@touch $@

$(VENV)/llama.cpp/bin/llama-quantize: | $(BIN)/pip
	@echo "Installing llama.cpp from conda-forge, for the tests to compare with."
	@$(call CONDA,llama.cpp) 'llama.cpp=9222=cpu*'

$(TOOLS_STAMP): | $(BIN)/pip
	@echo "Installing from conda-forge, for the tests: $(TOOLS)."
	@$(call CONDA,tools) $(TOOLS)
	@touch $@

$(PEER_STAMP): | $(BIN)/pip
	@echo "Compiling $(PEER), for the tests to compare with. It takes several minutes."
	@$(PYTHON) -m venv $(VENV)/peer
	@$(VENV)/peer/bin/python -m pip install --disable-pip-version-check --quiet '$(PEER)'
	@touch $@

$(AGENTS_STAMP): | $(BIN)/pip
	@echo "Installing the coding agents that the tests run."
	@$(call CONDA,agents/node) 'nodejs>=22'
	@cp tests/agents/package.json $(VENV)/agents
	@cd $(VENV)/agents && PATH="$$PWD/node/bin:$$PATH" npm install --silent --no-package-lock
	@$(PYTHON) -m venv $(VENV)/agents/aider
	@$(VENV)/agents/aider/bin/python -m pip install --disable-pip-version-check --quiet \
		-r tests/agents/requirements.txt
	@touch $@

$(VENV)/.lint: pyproject.toml | $(VENV)/.test
	@echo "Installing the linters."
	@$(call EXTRA,lint)
	@touch $@
