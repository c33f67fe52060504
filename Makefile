PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: serve test test-gpu lint

serve: .venv/installed
	exec $(BIN)/hicache serve $(MODEL) $(ARGS)

test: .venv/installed
	$(BIN)/pytest $(ARGS)

# Installs nothing and downloads nothing: it uses .venv if there is one, and otherwise $(PYTHON).
test-gpu: GPU_PYTHON = $(or $(wildcard $(BIN)/python),$(PYTHON))
test-gpu:
	$(GPU_PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU")'
	$(GPU_PYTHON) -m pytest tests/cuda --ignore tests/cuda/test_compilation.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
