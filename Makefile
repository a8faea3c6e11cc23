# Each target installs what it needs. CONTRIBUTING.md says what they are for.

PYTHON ?= python3
# The newest JAX that the zoo takes, the TPU's compiler and jax-triton need Python 3.12 or later.
NEWER_PYTHON ?= $(firstword $(foreach v,3.12 3.13,$(shell PYENV_VERSION=$(v) python$(v) -c 'import sys; print(sys.executable)' 2>/dev/null)))

NEWEST_JAX := 0.12.2
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
INPUTS := pyproject.toml constraints.txt
PYTEST := -m pytest --quiet --numprocesses auto --maxprocesses 4 $(PYTEST_ARGS)

.PHONY: lab test quick lint parity compile compile-gpu compile-all-gpus test-cuda test-newest test-all-cases test-released docs test-site serve-docs bench

lab: .venv/has-all
	$(BIN)/zoo lab $(LAB_ARGS)

test: .venv/has-dev .venv/has-peers
	$(BIN)/python $(PYTEST) --dist worksteal tests
	ZOO_CACHE_DIR="$(CURDIR)/build/cache" $(BIN)/python $(PYTEST) --dist loadscope --nbval --nbval-current-env --nbval-cell-timeout 300 lessons

quick: .venv/has-dev
	$(BIN)/python $(PYTEST) --dist worksteal -m "not slow" tests

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

parity: .venv/has-dev .venv/has-peers
	$(BIN)/python $(PYTEST) --dist worksteal tests/parity/test_*.py 'tests/test_docs.py::test_examples_run[docs/frameworks.md]'

compile: .venv/has-all .venv-compile/ready
	$(BIN)/zoo compile

compile-gpu: .venv/has-all .venv/has-gpu
	$(BIN)/zoo compile --chip h100
	$(BIN)/zoo compile --chip v5e --chip v6e --lower-only

compile-all-gpus: .venv/has-all .venv/has-gpu
	for dtype in float32 bfloat16 float16; do \
		$(BIN)/zoo compile --chip a100 --chip a10 --chip h100 --dtype $$dtype || exit 1; \
	done

test-cuda: .venv-cuda/ready
	.venv-cuda/bin/python $(PYTEST) --dist worksteal tests/backends/gpu/test_launch.py

test-newest: .venv-newest/ready
	.venv-newest/bin/python -m pip install --quiet jax==$(NEWEST_JAX) jaxlib==$(NEWEST_JAX)
	.venv-newest/bin/python $(PYTEST) --dist worksteal --ignore tests/backends/gpu/test_lessons.py \
		tests/backends tests/core tests/tools/test_check.py tests/tools/test_explain.py
	.venv-newest/bin/python $(PYTEST) --dist worksteal -m "not slow" tests/ops/test_registry.py

test-all-cases: export ZOO_CASE_STRIDE := 1
test-all-cases: export ZOO_DEFAULT_XLA_FLAGS := 1
test-all-cases: .venv/has-dev .venv/has-peers
	$(BIN)/python $(PYTEST) --dist worksteal \
		tests/ops/test_registry.py::test_values_and_gradients_match_the_reference \
		tests/ops/test_registry.py::test_the_triton_source_gives_the_right_values \
		tests/parity/test_operators.py::test_kernel_matches_torch

test-released: .venv/has-dev
	$(BIN)/python $(PYTEST) --dist worksteal tests/released/test_notebooks.py

docs: .venv/has-dev
	$(BIN)/python -m website
	$(BIN)/mkdocs build --strict

test-site: docs
	$(BIN)/python -m pytest --quiet tests/site/test_*.py

serve-docs: docs
	$(BIN)/mkdocs serve

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name it: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-%: $(INPUTS) | $(BIN)/python
	@echo 'Installing the "$*" extra into .venv. The first time takes a few minutes.'
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	@touch $@

# libtpu gets an environment of its own, which only `zoo compile` starts: see docs/accelerators.md.
# A failed install is removed, or `zoo compile` would take it for the compilers.
.venv-compile/ready: PACKAGES := --editable ".[gpu]" "jax[tpu]"
.venv-newest/ready: PACKAGES := --editable ".[gpu]" hypothesis pytest pytest-xdist
.venv-cuda/ready: PACKAGES := --constraint constraints-cuda.txt --editable ".[gpu]" jax-cuda13-plugin pytest pytest-xdist
.venv-cuda/ready: constraints-cuda.txt
.venv-compile/ready .venv-cuda/ready .venv-newest/ready: $(INPUTS)
	@test -n "$(NEWER_PYTHON)" || { echo "Python 3.12 or 3.13 is needed. Name it: make NEWER_PYTHON=/path/to/python"; exit 1; }
	$(NEWER_PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) $(PACKAGES) || { rm -r $(@D); exit 1; }
	@touch $@
