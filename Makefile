PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*)

.PHONY: demo test test-quick test-examples test-lowest lint docs plots dist bench bench-wide bench-train study test-engines test-vllm test-sglang test-llama bench-llama test-mlx test-windows test-arm

demo: .venv/installed
	$(BIN)/gramlet demo

# A process for each core, so none needs threads of its own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --dist worksteal
CORE := $(addprefix tests/,codecs kernels pack sources families compress plan text memory cli test_transaction.py test_layout.py)
LOWEST := $(CORE) $(addprefix tests/,attach decoder training adapters gaterq evaluation)

test: lint
	$(PYTEST)

test-quick: .venv/installed
	$(PYTEST) $(CORE) -m "not slow" -k "not test_gpu"

test-examples: .venv/installed
	$(PYTEST) -rs -m page tests/docs

# Each `>=` of pyproject.toml as `==`. torch stays, since its oldest release brings gigabytes of CUDA.
test-lowest:
	test -d .venv-lowest || $(PYTHON) -m venv .venv-lowest
	sed -n '/^dependencies/,/^gpu/s/^  "\(.*\)>=\([0-9.]*\)".*/\1==\2/p' pyproject.toml | grep -v torch > .venv-lowest/pins.txt
	.venv-lowest/bin/pip install --quiet --no-compile --constraint .venv-lowest/pins.txt torch==2.13.0 ".[models]" bitsandbytes peft pytest pytest-xdist
	$(subst $(BIN),.venv-lowest/bin,$(PYTEST)) $(LOWEST) -m "not slow and not page" -k "not test_gpu"

docs: .venv/installed
	$(BIN)/python tools/write_reference.py
	$(BIN)/mkdocs build --quiet

plots: .venv/installed
	$(BIN)/python -m benchmarks.plots

dist: .venv/installed
	$(BIN)/python -m build

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/llama-tools
	$(BIN)/python -m benchmarks.codecs $(ARGS)

bench-llama: .venv/llama-tools
	PYTHONPATH=tests/support $(BIN)/python -m benchmarks.serving.llama_serving $(ARGS)

bench-wide: .venv/installed
	$(BIN)/python -m benchmarks.wide $(ARGS)

bench-train: .venv/installed
	$(BIN)/python -m benchmarks.training.step $(ARGS)

study: .venv/installed
	$(BIN)/python -m benchmarks.training.xgram $(ARGS)

# The plug-in inside stock builds of llama.cpp, which are kept in ~/.cache/gramlet-tests.
test-llama: .venv/llama-tools
	$(BIN)/pytest -q --confcutdir engine_tests/llama engine_tests/llama $(ARGS)

.venv/llama-tools: engine_tests/requirements/llama.txt .venv/installed
	$(BIN)/pip install --quiet --requirement $<
	touch $@

# Other platforms, from Linux: Wine and qemu. What they build is kept in ~/.cache/gramlet-tests too.
test-windows test-arm: test-%: .venv/llama-tools
	$(BIN)/pytest -q --confcutdir engine_tests/$* engine_tests/$* $(ARGS)

# mlx-vlm on its CPU backend, in an environment that has no torch.
test-mlx: .venv-mlx/installed
	.venv-mlx/bin/pytest -q --confcutdir engine_tests/mlx engine_tests/mlx $(ARGS)

# The plug-ins inside the real engines, on a CPU. The engines' pins conflict, so each has an environment.
test-engines: test-vllm test-sglang

test-vllm test-sglang: test-%: .venv-%/installed
	.venv-$*/bin/python -m engine_tests $* $(ARGS)

.venv-%/installed: engine_tests/requirements/%.txt engine_tests/requirements/%-imports.txt pyproject.toml $(NATIVE)
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --no-deps --requirement $<
	$(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts --requirement $(word 2,$^) pytest --editable .
	touch $@

# torch is pinned here, so that the figures can be repeated; the package itself takes any recent one.
.venv/installed: pyproject.toml $(NATIVE)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 transformers==5.27.1 triton==3.8.0 --editable ".[models,gpu,bench,dev]"
	touch $@
