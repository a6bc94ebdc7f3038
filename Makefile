PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PREPARED := .venv/prepared
DBT := .venv/dbt/installed

.PHONY: install demo test pytest pytest-pooled check format pin clean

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

# For the test of examples/dagster_project. dbt needs an older pathspec than mypy does, so it has a folder of its own.
$(DBT): tests/orchestration/dbt-requirements.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --no-deps --target $(@D) --requirement $<
	touch $@

demo: $(PREPARED)
	@exec $(BIN)/lumen-etl demo

test: check pytest pytest-pooled

# More processes than cores, since many tests mostly wait.
pytest: $(PREPARED) $(DBT)
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal

# Backfill, follow and serve once more, through PgBouncer and with a publication for all tables.
POOLED_TESTS := \
	'tests/cli/test_up.py::test_a_webhook_a_stream_and_a_dump_each_get_every_row[all]' \
	tests/orchestration/test_workers.py \
	tests/cli/test_commands.py::test_backfill_resumes_redoes_and_marks_only_whole_partitions \
	tests/store/test_store.py::test_writers_on_one_range_beside_a_reader \
	tests/store/test_store.py::test_changed_content_is_reported_and_leaves_no_trace \
	tests/cli/test_commands.py::test_follow_mirrors_prunes_and_starts_over_after_a_reset \
	tests/pipeline/test_follower.py::test_a_second_follower_stands_by \
	tests/pipeline/test_follower.py::test_a_backfill_in_the_followers_own_segment \
	tests/api/test_access.py::test_the_commands_and_a_limit_across_workers \
	tests/api/test_api.py::test_health_from_an_empty_database_to_a_stale_one \
	tests/api/test_feed.py::test_long_polls_and_streams_wake_on_commit_and_resume_exactly \
	tests/api/test_webhooks.py::test_pause_replay_rewind_retention_and_reset

pytest-pooled: $(PREPARED)
	$(BIN)/python -m pytest --pooler --publication $(POOLED_TESTS)

check: $(INSTALLED)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/python -m tests.support.reference_pages

# Records the versions now in .venv.
pin:
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip --exclude uv --exclude setuptools > constraints.txt

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache .hypothesis
