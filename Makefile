# Every target sets up what it needs in .venv. To choose the interpreter: make PYTHON=python3.13 TARGET
PYTHON ?= python3 python3.14 python3.13 python3.12 python3.11 python
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: help demo test test-slow test-fleet test-languages test-browser test-packaging check format generate generate-go release-protocol bench fleet

help:
	@awk -F ':.*## ' 'NF == 2 && /^[a-z]/ { printf "make %-17s %s\n", $$1, $$2 }' Makefile

demo: .venv/has-product ## See an agent stream, call a tool and be steered; needs no key
	@$(BIN)/turnwire demo

test: .venv/has-tools ## Run the quick tests, which need only Python
	$(BIN)/pytest $(IN_PARALLEL)

test-slow: .venv/has-tools ## Run the tests that start many processes or crash at every write; needs only Python
	$(BIN)/pytest $(IN_PARALLEL) -m 'slow and not fleet and not languages and not packaging'

test-fleet: .venv/has-tools ## Test replicas; needs PostgreSQL and Temporal
	$(BIN)/pytest -m fleet

test-languages: .venv/has-tools ## Test the other languages' clients; needs Node, Go, Maven, nginx and grpcurl
	$(BIN)/pytest -m languages

test-browser: .venv/has-tools ## Use the console and the example chat in a real browser; needs Chromium and Node
	$(BIN)/pytest -m browser

test-packaging: .venv/has-tools ## Install the packages into fresh environments and use them; needs git
	$(BIN)/pytest -m packaging

check: .venv/has-tools ## Check style, types, import layers and the protocol
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	$(BIN)/python scripts/protocol.py check

format: .venv/has-tools ## Format the Python and proto files
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/buf format --write

generate: .venv/has-tools ## Regenerate the Python code from the proto files
	$(BIN)/python scripts/generate.py

generate-go: .venv/has-tools ## Regenerate the Go SDK's code from the proto files; needs Go
	$(BIN)/python scripts/generate_go.py

release-protocol: .venv/has-tools ## Record the proto files as released; from then on they can only grow
	$(BIN)/python scripts/protocol.py release

bench: .venv/has-tools ## Measure the cost of a step
	$(BIN)/python -m bench

fleet: .venv/has-tools ## Start PostgreSQL, Temporal and two replicas on this machine
	$(BIN)/python scripts/fleet.py

# pip comes last in a new environment, so an interrupted set-up starts again.
$(BIN)/pip:
	@for python in $(PYTHON); do \
	  if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
	    exec "$$python" -m venv .venv; \
	  fi; \
	done; \
	echo "Turnwire needs Python 3.11 or newer, and found $$($(firstword $(PYTHON)) -V 2>&1)." >&2; \
	echo "Install a newer one, or name it: make PYTHON=/path/to/python $(MAKECMDGOALS)" >&2; \
	exit 1

.venv/has-product: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Turnwire into .venv (about a minute, the first time)"
	@$(INSTALL) .
	@touch $@

.venv/has-tools: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Turnwire and its development tools into .venv (a minute or two, the first time)"
	@$(INSTALL) '.[dev,fleet]'
	@touch $@ .venv/has-product
