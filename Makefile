PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is a moray eel?

BIN := .venv/bin
INSTALLED := .venv/.installed
LLAMA_CPP ?= .conformance/llama.cpp/bin
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 GPU)

.PHONY: fuzz soak check-extras check-install run test lint protos install accuracy conformance conformance-agents conformance-clients conformance-eagle3 conformance-gguf

run: $(INSTALLED)
	$(BIN)/moray generate "$(PROMPT)" --model $(MODEL) --temperature 0 --max-tokens 200

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find kernels -name '*.cu' -o -name '*.cuh' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check

# These two install outside clients into .conformance/. GSM8K names a local copy of that data set.
conformance-clients: $(INSTALLED)
	$(BIN)/python -m conformance.clients $(if $(GSM8K),--gsm8k "$(GSM8K)") $(ARGS)

accuracy: $(INSTALLED)
	$(BIN)/python -m conformance.accuracy "$(MODEL)" $(if $(GSM8K),--gsm8k "$(GSM8K)") $(ARGS)

protos:
	$(BIN)/python protos/generate.py

conformance: conformance-clients conformance-agents conformance-gguf conformance-eagle3

conformance-agents: $(INSTALLED)
	$(BIN)/python -m conformance.agents $(ARGS)

conformance-eagle3: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .conformance/speculators --requirement conformance/requirements/speculators.txt
	PYTHONPATH=.conformance/speculators $(BIN)/python -m pytest conformance/eagle3 $(ARGS)

conformance-gguf: $(INSTALLED) $(LLAMA_CPP)/llama-server
	LLAMA_CPP=$(LLAMA_CPP) $(BIN)/python -m pytest -s conformance/llama_cpp $(ARGS)

.conformance/llama.cpp/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.conformance/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'

# Hostile requests, and then ten minutes of load on CPU while ranks are killed and frozen.
soak: $(INSTALLED)
	$(BIN)/python -m tests.end_to_end.soak $(ARGS)

# Ten minutes for each harness in tests/fuzz. A finding is saved as crash-*, and ends the run.
FUZZ ?= $(basename $(notdir $(wildcard tests/fuzz/[a-z]*.py)))
fuzz: $(INSTALLED)
	$(BIN)/python -m pip install --quiet atheris
	for harness in $(FUZZ); do $(BIN)/python -m tests.fuzz.$$harness -max_total_time=600 $(ARGS) || exit; done

# Resolves all the extras together, as a clean install on a GPU host would, without installing them.
check-extras: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --all-extras --python $(BIN)/python --python-platform x86_64-manylinux_2_34 \
		pyproject.toml >/dev/null

# Installs from a wheel and from a git URL, each into a clean environment.
check-install: $(INSTALLED)
	$(BIN)/python -m pytest -s tests/end_to_end/check_install.py $(ARGS)

# For the tests of docker-compose.yml, where Docker's own is missing.
.conformance/compose/bin/docker-compose:
	micromamba create --yes --quiet --prefix $(CURDIR)/.conformance/compose --channel conda-forge docker-compose

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
ifeq ($(HAS_GPU),)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
else
	$(BIN)/python -m pip install --quiet --editable '.[cuda,dev]'
endif
	$(BIN)/python -m pip install --quiet --no-deps trl==1.20.0  # The tests read its chat templates.
	touch $@
