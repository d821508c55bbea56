PYTHON ?= python3
EXTRAS ?= dev
# Modules are compiled when first imported, which is far less work than at the install.
unexport PYTHONDONTWRITEBYTECODE

QUICK_TESTS = tests/core/test_compiler_options.py tests/envs/wrappers/test_consumers.py \
	tests/training/test_training.py::test_a_run_directory_holds_its_config_and_logs \
	tests/test_stale_code.py::test_fingerprint_covers_a_closure_inside_the_users_jit \
	tests/cli/test_main.py::test_json_is_alone_on_stdout_and_progress_goes_to_stderr

# If PYTHON is given, a virtual environment of another version is rebuilt.
ifneq ($(origin PYTHON),file)
MISMATCHED := $(foreach marker,$(wildcard .venv-*/ready),$(shell \
	[ "$$($(PYTHON) -V)" = "$$($(dir $(marker))bin/python -V)" ] || echo $(marker)))
endif

.PHONY: demo test test-quick check docs $(MISMATCHED)

demo: .venv-demo/ready
	.venv-demo/bin/v2xlab compare

test: .venv-test/ready
	.venv-test/bin/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

test-quick: .venv-quick/ready
	.venv-quick/bin/pytest $(QUICK_TESTS)

check: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# The reference pages depend on docstrings, so every page is read again.
docs: .venv-test/ready
	.venv-test/bin/sphinx-build --fail-on-warning --fresh-env --quiet --doctree-dir build/doctrees docs build/docs

.venv-demo/ready: PACKAGES = .
.venv-test/ready: PACKAGES = '.[$(EXTRAS)]'
.venv-quick/ready: PACKAGES = '.[envs]' hypothesis pytest
.venv-demo/ready .venv-test/ready .venv-quick/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("v2xlab needs Python 3.11 or later. Name one: make demo PYTHON=python3.11")'
	$(PYTHON) -m venv $(if $(filter $@,$(MISMATCHED)),--clear) $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check --no-compile --constraint constraints.txt --editable $(PACKAGES)
	touch $@
