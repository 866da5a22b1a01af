PYTHON ?= python3
VENV ?= .venv
# The tested version. TORCH=torch takes the latest.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
PYTEST := $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal
OLDEST := $(VENV)/oldest-lightning
# Modules are compiled when they are first used, not at install time, so that must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-oldest test-install test-gpu test-simulated lint benchmarks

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
	$(PYTHON) -m pytest -m "gpu or real_gpu" --durations 5 tests/gpu tests/diagnosis tests/test_demo.py
	PYTHONPATH=. $(PYTHON) benchmarks/overhead.py --accelerator cuda --rounds 3 --case "100 tensors" --case "short step"

# Those at a small size and recovery's, on tests/support/simulated_cuda. A leak needs too many steps.
test-simulated: $(VENV)/.installed-dev
	$(PYTEST) --simulated-cuda -m "not slow" tests/recovery tests/end_to_end tests/gpu \
		--ignore tests/gpu/test_leaks.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict lightning_memguard

benchmarks: $(VENV)/.installed-dev
	$(PIP) --editable ".[dev,peers]"
	$(BIN)/python benchmarks/overhead.py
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
