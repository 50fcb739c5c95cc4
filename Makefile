PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is a moray eel?

BIN := .venv/bin
INSTALLED := .venv/.installed
LLAMA_CPP ?= .conformance/llama.cpp/bin
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 GPU)

.PHONY: run test lint protos install conformance conformance-gguf

run: $(INSTALLED)
	$(BIN)/moray generate "$(PROMPT)" --model $(MODEL) --temperature 0 --max-tokens 200

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check

protos:
	$(BIN)/python protos/generate.py

conformance: conformance-gguf

conformance-gguf: $(INSTALLED) $(LLAMA_CPP)/llama-server
	LLAMA_CPP=$(LLAMA_CPP) $(BIN)/python -m pytest -s conformance/llama_cpp $(ARGS)

.conformance/llama.cpp/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.conformance/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
ifeq ($(HAS_GPU),)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
else
	$(BIN)/python -m pip install --quiet --editable '.[cuda,dev]'
endif
	touch $@
