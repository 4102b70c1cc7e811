PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test installs bench

run: .venv/installed
	$(BIN)/python run_sim.py --strategy best-local --clients 35 --hetero

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q flwr_iot flwr_iot/strategies flwr_iot/clients flwr_iot/datasets
	$(BIN)/pytest -q -n 3 --dist worksteal

installs: .venv/installed
	$(BIN)/pytest -q -m "" tests/test_installs.py

bench: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/speed.py $(if $(DATA),--data '$(DATA)')
	$(BIN)/python benchmarks/streams.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
