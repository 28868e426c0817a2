PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*)

.PHONY: demo test test-quick lint bench study test-engines test-vllm test-sglang

demo: .venv/installed
	$(BIN)/gramlet demo

# A process for each core, so none needs threads of its own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --dist worksteal
CORE := $(addprefix tests/,codecs kernels pack sources families compress plan text memory cli test_files.py test_layout.py)

test: lint
	$(PYTEST)

test-quick: .venv/installed
	$(PYTEST) $(CORE) -m "not slow" -k "not test_gpu"

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m benchmarks.codecs

study: .venv/installed
	$(BIN)/python -m benchmarks.training.xgram $(ARGS)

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
