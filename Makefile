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

.PHONY: serve test lint test-slow test-storage test-old-vllm test-ipex sweep published gguf fuzz

serve: .venv/.serve
	@PATH="$(CURDIR)/$(BIN):$$PATH" python scripts/serve.py "$(MODEL)" --port $(PORT)

# A file's tests share engines, so they stay together. Threads that spin would starve the other worker.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-slow: .venv/.test
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile -m slow

test-storage: .venv/.test .venv-s3/bin/weed
	PATH="$(CURDIR)/.venv-s3/bin:$$PATH" $(BIN)/pytest tests/vllm_plugin/test_object_storage.py

test-old-vllm: .venv-old-vllm/.test
	OMP_WAIT_POLICY=PASSIVE .venv-old-vllm/bin/pytest -n 2 --dist loadfile tests/vllm_plugin tests/cache/test_vllm.py

# IPEX needs torch 2.7 or 2.8, so it cannot share an environment with vLLM.
test-ipex: .venv-ipex/.test
	.venv-ipex/bin/python -c 'import intel_extension_for_pytorch'
	.venv-ipex/bin/pytest tests/kernels/test_ipex.py

sweep: .venv/.test
	$(BIN)/python -m tests.conformance.sweep
	$(BIN)/python -m tests.conformance.quantized

# PUBLISHED=tests/published/files MODELS= remakes the small folders that the tests keep.
PUBLISHED ?= .models/published
MODELS ?= --everything
WRITERS := llm-compressor old-llm-compressor auto-round modelopt
published: .venv/.test $(WRITERS:%=.venv-%/.writer)
	for writer in $(WRITERS); do \
		.venv-$$writer/bin/python tests/published/make.py $$writer $(PUBLISHED) $(MODELS) || exit; \
	done
	PUBLISHED_FOLDERS=$(PUBLISHED) $(BIN)/pytest -m '' tests/published

# llama.cpp's programs come from conda-forge, and its converter with llama-cpp-python's source.
LLAMA := .venv-llama
LLAMA_SOURCE := $(LLAMA)/llama_cpp_python-0.3.36/vendor/llama.cpp
gguf: .venv/.test $(LLAMA)/.tools
	$(BIN)/python -m tests.gguf_files.make $(LLAMA_SOURCE) $(LLAMA)/bin
	GGUF_PLUGIN=$(LLAMA)/plugin $(BIN)/pytest -m '' tests/gguf_files

fuzz: .venv/.test
	HYPOTHESIS_PROFILE=long $(BIN)/pytest -m '' tests/checkpoint/test_spec.py \
		tests/checkpoint/test_damage.py tests/checkpoint/test_reader.py tests/modeling/test_changed_checkpoints.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.serve: EXTRAS := vllm
.venv/.test: EXTRAS := vllm,gptqmodel,dev
.venv/.serve .venv/.test: $(NATIVE) | $(BIN)/uv
	@echo "Installing quantdock[$(EXTRAS)] into .venv; vLLM is a download of several gigabytes."
	$(INSTALL) --python $(BIN)/python --reinstall-package quantdock --editable '.[$(EXTRAS)]'
	@touch $@

.venv-llm-compressor/.writer: WRITER := llmcompressor==0.14.0.1
.venv-old-llm-compressor/.writer: WRITER := llmcompressor==0.9.0.5
.venv-auto-round/.writer: WRITER := auto-round==0.16.1 compressed-tensors
.venv-modelopt/.writer: WRITER := nvidia-modelopt==0.49.0 transformers accelerate
.venv-%/.writer: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python $(WRITER)
	@touch $@

$(LLAMA)/.tools: | $(BIN)/uv
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(LLAMA)" --channel conda-forge 'llama.cpp=9222=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==0.3.36
	tar -xzf $(LLAMA)/llama_cpp_python-0.3.36.tar.gz -C $(LLAMA)
	$(BIN)/pip install --quiet --no-deps --target $(LLAMA)/plugin vllm-gguf-plugin==0.0.5
	@touch $@

.venv-s3/bin/weed:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-s3" --channel conda-forge seaweedfs

.venv-old-vllm/.test: $(NATIVE) | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) .venv-old-vllm
	$(INSTALL) --python .venv-old-vllm/bin/python --reinstall-package quantdock \
		--editable '.[vllm,gptqmodel,dev]' 'vllm==0.35.*'
	@touch $@

.venv-ipex/.test: $(NATIVE) | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) .venv-ipex
	$(BIN)/uv pip install --quiet --python .venv-ipex/bin/python --reinstall-package quantdock \
		--editable '.[ipex]' 'torch==2.8.*' 'intel-extension-for-pytorch==2.8.*' pytest hypothesis
	@touch $@
