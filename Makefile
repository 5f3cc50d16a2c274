PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test install

demo: install
	$(BIN)/p2p-recon run

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	export P2P_RECON_TEST_FOLDER=$$(mktemp -d); trap 'rm -rf "$$P2P_RECON_TEST_FOLDER"' EXIT; \
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m "not ray" --numprocesses 2 --dist loadfile && \
	$(BIN)/pytest -m ray

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "p2p-recon needs Python 3.11 or 3.12: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
