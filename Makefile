PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000

BIN := .venv/bin
# uv resolves vLLM's 200 packages in seconds. Without bytecode, every vLLM process compiles it anew.
INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode
NATIVE := setup.cfg setup.py $(shell find quantdock vllm_plugin -name '*.[ch]')

export VLLM_NO_USAGE_STATS := 1
export DO_NOT_TRACK := 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint test-slow fuzz

serve: .venv/.serve
	@PATH="$(CURDIR)/$(BIN):$$PATH" python scripts/serve.py "$(MODEL)" --port $(PORT)

test: lint
	$(BIN)/pytest

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: .venv/.test
	$(BIN)/pytest -m slow

fuzz: .venv/.test
	HYPOTHESIS_PROFILE=long $(BIN)/pytest tests/test_spec.py tests/test_checkpoint.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.serve: EXTRAS := vllm
.venv/.test: EXTRAS := vllm,gptqmodel,dev
.venv/.serve .venv/.test: $(NATIVE) | $(BIN)/uv
	@echo "Installing quantdock[$(EXTRAS)] into .venv; vLLM is a download of several gigabytes."
	$(INSTALL) --python $(BIN)/python --reinstall-package quantdock --editable '.[$(EXTRAS)]'
	@touch $@
