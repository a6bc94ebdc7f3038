PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PREPARED := .venv/prepared

.PHONY: install demo test pytest check format pin clean

install: $(PREPARED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@# On every core, where pip uses one. Some packages hold files that are not meant to compile.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib api lumen_etl plugins || true
	touch $@

$(PREPARED): $(INSTALLED)
	$(BIN)/lumen-etl prepare
	touch $@

demo: $(PREPARED)
	@exec $(BIN)/lumen-etl demo

test: check pytest

# More processes than cores, since many tests mostly wait.
pytest: $(PREPARED)
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal

check: $(INSTALLED)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/python -m tests.reference_pages

# Records the versions now in .venv.
pin:
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip --exclude uv --exclude setuptools > constraints.txt

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache .hypothesis
