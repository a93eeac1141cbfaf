PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint bench gpu-check

demo: .venv/required
	$(BIN)/python train_sgmt.py
	$(BIN)/python caption.py slide_dir/ --checkpoint runs/sgmt-demo/model.pt

test: .venv/testing
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/testing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	# mypy follows the imports only as they are laid out when installed.
	rm -rf build
	$(BIN)/python -m pip install -q --no-deps --no-build-isolation --target build/types .
	cp -r bench build/types
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p plaincap -p bench

bench: .venv/testing
	$(BIN)/python -m bench.speed

gpu-check: .venv/testing
	$(BIN)/python -m bench.gpu_check

.venv/required: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements.txt
	touch $@

.venv/testing: .venv/required requirements-test.txt
	$(BIN)/python -m pip install -q -r requirements.txt -r requirements-test.txt
	touch $@
