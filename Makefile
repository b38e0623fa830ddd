# The first of these commands that is Python 3.14 or later creates the venv.
PYTHON ?= python3.14 python3.15 python3
VENV ?= .venv
PYTEST_ARGS ?=

BIN := $(VENV)/bin
# Guests cannot write bytecode, so it is compiled on installation.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
PRINT_EXECUTABLE := -c 'import sys; sys.version_info < (3, 14) and sys.exit(1); print(sys.executable)'

.PHONY: run test lint docs

run: $(VENV)/.has-engine
	$(BIN)/agentenv run scenarios/gridworld.toml

test: $(VENV)/.has-test
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build

# A pyenv shim fails in this directory unless .python-version names an installed version. So each
# command is tried from /, first with pyenv's default and then with the version in its own name.
# An existing venv is replaced only if its Python is too old or no longer runs.
$(BIN)/uv:
	@$(BIN)/python $(PRINT_EXECUTABLE) >/dev/null 2>&1 && exit; \
	for command in $(foreach name,$(PYTHON),$(if $(findstring /,$(name)),$(abspath $(name)),$(name))); do \
	  for version in "$$PYENV_VERSION" "$${command##*python}"; do \
	    python=$$(cd / && PYENV_VERSION=$$version $$command $(PRINT_EXECUTABLE) 2>/dev/null) && \
	      exec "$$python" -m venv --without-pip $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV); \
	  done; \
	done; \
	echo "Python 3.14 or later is required (tried: $(PYTHON)). Set PYTHON=/path/to/python." >&2; \
	exit 1
	$(BIN)/python -m ensurepip --default-pip >/dev/null
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.has-engine: pyproject.toml | $(BIN)/uv
	$(INSTALL)
	@touch $@

# Installs the dependency group that the stem names.
$(VENV)/.has-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --group $*
	@touch $@
