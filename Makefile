PYTHON ?= python3
VENV ?= .venv
# The tested version. TORCH=torch takes the latest.
TORCH ?= torch==2.13.0
# Mock CUDA needs a CUDA build, which gets an environment of its own.
CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
PYTEST_OPTIONS := --quiet --numprocesses 2 --dist worksteal
PYTEST := $(BIN)/pytest $(PYTEST_OPTIONS)
OLDEST := $(VENV)/oldest-lightning
# Modules are compiled when they are first used, not at install time, so that must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-oldest test-install test-gpu test-mock docs lint benchmarks

demo: $(VENV)/.installed
	$(BIN)/lightning-memguard demo

test: $(VENV)/.installed-dev
	$(PYTEST)

test-quick: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow" tests/recovery tests/offloading/test_offloader.py tests/test_layers.py

test-oldest: $(VENV)/.installed-dev
	test -d $(OLDEST) || $(PIP) --no-deps --target $(OLDEST) lightning==2.4.0 pytorch-lightning==2.4.0
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) \
		-m "not slow" $(sort $(wildcard tests/end_to_end/test_*.py tests/compat/test_*.py))

test-install: $(VENV)/.installed-dev
	.ci/check-install $(abspath $(BIN))/python

# Installs nothing: it uses the Python that has the GPU's torch, and needs pytest beside the dependencies.
test-gpu:
	$(PYTHON) -m tests.gpu.report

# On tests/support/mock_cuda: first whole sessions, then the tests that start it themselves.
test-mock: $(CUDA_VENV)/.installed-dev
	$(CUDA_VENV)/bin/pytest $(PYTEST_OPTIONS) --mock-cuda -m "not slow" \
		tests/gpu tests/recovery tests/trainer/test_oom_report.py
	$(CUDA_VENV)/bin/pytest $(PYTEST_OPTIONS) -m starts_mock \
		$(shell grep -rl --include "test_*.py" run_on_mock_cuda tests)

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict lightning_memguard

benchmarks: $(VENV)/.installed-dev
	$(PIP) --editable ".[dev,peers]"
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/observing.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/lasting_pressure.py
	$(BIN)/python benchmarks/offloading.py
	$(BIN)/python benchmarks/leaks.py
	$(BIN)/python benchmarks/explain.py
	$(BIN)/python benchmarks/instructions.py

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) $(TORCH)
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	touch $@

$(VENV)/.installed-docs: $(VENV)/.installed
	$(PIP) --editable ".[docs]"
	touch $@

# About 6 GB. An index of CPU builds, if one is set, must not supply this torch.
$(CUDA_VENV)/.installed-dev: pyproject.toml
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	env -u PIP_EXTRA_INDEX_URL $(CUDA_VENV)/bin/python -m pip install --quiet --no-compile $(CUDA_TORCH)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
