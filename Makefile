PYTHON ?= python3
PEER_PYTHON ?= python3.14
BIN := .venv/bin

.PHONY: demo test test-slow test-interpreted lint docs docs-examples bench

demo: .venv/installed
	$(BIN)/kuji simulate ten-arms --out out/ten-arms

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m 'not slow'

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m slow

test-interpreted: .venv/installed-dev
	NUMBA_DISABLE_JIT=1 $(BIN)/pytest -n 2 tests/bandit/test_conformance.py tests/simulation/test_conformance.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/zensical build --clean --strict

docs-examples: .venv/installed-dev
	KUJI_UPDATE_DOCS=1 $(BIN)/pytest tests/test_docs.py

bench: .venv/installed-dev .venv-peers/installed
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/python benchmarks/cold_start.py
	$(BIN)/python benchmarks/simulator.py
	$(BIN)/python benchmarks/live.py
	$(BIN)/python benchmarks/candidates.py speed
	$(BIN)/python benchmarks/candidate_store.py
	$(BIN)/python benchmarks/evaluation.py speed
	$(BIN)/python benchmarks/verdicts.py speed
	$(BIN)/python benchmarks/store.py
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/service_overhead.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/cluster.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed

.venv-peers/installed: benchmarks/requirements-isolated.txt
	$(PEER_PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
