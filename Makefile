# Each target makes the virtual environment that it needs. Example: make serve ARGS="--port 9000"
PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv/lowest

# Tests start Python again and again, so the first process must be free to save its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint lowest

serve: .venv/.run
	@$(BIN)/octavo serve $(ARGS)

# Each core has a process of its own, so more BLAS threads would only spin.
test: .venv/.dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m 'not slow' $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lowest: .venv/.lowest
	$(LOWEST)/bin/pytest --quiet --noconftest -p no:cacheprovider \
		.ci/test_dependencies.py tests/released

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Octavo needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/.run

.venv/.lowest: .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --editable .
	$(BIN)/uv pip install --quiet --python $(LOWEST) httpx pytest
	@touch $@
