PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: train test test-all test-long test-full-size test-cluster test-lerobot lint gpu-check

train: $(READY)
	$(BIN)/python train.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadscope -m "not (long or full_size or cluster or lerobot)" $(ARGS)

test-all: $(READY) .venv-lerobot/.installed
	$(BIN)/python -m pytest -n 2 --dist loadscope $(ARGS)

test-long: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadscope -m long $(ARGS)

test-full-size: $(READY)
	$(BIN)/python -m pytest -n 2 -m full_size $(ARGS)

test-cluster: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadscope -m cluster $(ARGS)

test-lerobot: $(READY) .venv-lerobot/.installed
	$(BIN)/python -m pytest -n 2 -m lerobot $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Uses the environment that is there, so that it runs on a GPU image with no network.
gpu-check:
	PYTHONPATH=src:$$PYTHONPATH $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --no-deps --no-build-isolation --editable .
	touch $@

# Version 3 of the format needs lerobot 0.4, and version 2 an earlier one.
.venv-lerobot/.installed: tests/lerobot_oracle/requirements.txt
	$(PYTHON) -m venv .venv-lerobot
	.venv-lerobot/bin/pip install --requirement $<
	.venv-lerobot/bin/pip install --upgrade --no-deps --target .venv-lerobot/0.3.3 lerobot==0.3.3 datasets==3.6.0
	.venv-lerobot/bin/pip install --upgrade --no-deps --target .venv-lerobot/0.4.4 lerobot==0.4.4
	touch $@
