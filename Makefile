PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin

.PHONY: demo lab test test-gpu test-lowest test-colab test-binder lint benchmark

demo: .venv/installed
	$(BIN)/perfnb train

lab: .venv/installed
	$(BIN)/jupyter lab notebooks/tour.ipynb

# Workers take whole files, in the order of tests/conftest.py. Idle threads sleep, since spinning
# ones would starve the other worker.
test: .venv/installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile \
		--no-loadscope-reorder $(TESTS)

# These three build environments of their own, with micromamba; see docs/installing.md.
test-lowest:
	.ci/lowest

test-colab:
	.ci/colab

test-binder: .venv/installed
	.ci/binder

# In the Python of a machine with a GPU, after: pip install '.[cuda13]' pytest pytest-timeout hypothesis
test-gpu:
	$(PYTHON) -m pytest -m gpu tests/fusion tests/data tests/kernels tests/memory

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"perfnb needs Python 3.11 or newer; run make with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
