PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install run demo demo-down docs reference test test-all gpu-check lint programs

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

run: install
	$(BIN)/fedmeadow run $(ARGS)

demo:
	deploy/demo.sh up

demo-down:
	deploy/demo.sh down

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

reference: install
	$(BIN)/python docs/tools/write_reference.py

# The tests put the shipped proxy in front of a SuperLink, and open a report in a browser.
programs:
	@PATH="$$PATH:/usr/sbin"; command -v nginx >/dev/null && command -v chromium >/dev/null || { \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$sudo apt-get update -qq && $$sudo apt-get install -y -qq nginx-light chromium; }

# More processes than cores: the tests of deployments mostly wait.
PYTEST := $(BIN)/pytest --numprocesses 4 --dist worksteal

test: lint docs programs
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-all: lint docs programs
	$(PYTEST) $(ARGS)

# On a machine with a CUDA card: its tests, and then the table of docs/background/speed.md.
gpu-check: install
	$(PYTEST) -m gpu
	$(BIN)/python benchmarks/whole_rounds.py $(ARGS)
