PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
CSRC := $(wildcard kernels/specray_kernels/cpu/csrc/*)
PROTO := specray/api/proto/inference.proto

.PHONY: run install test test-kernels compile-kernels lint proto constraints

run: install
	$(BIN)/specray serve $(ARGS)

install: .venv/.installed

test: install
	$(PYTEST) $(ARGS)

test-kernels: install
	$(PYTEST) tests/kernels $(ARGS)

# All models and tilings for each chip, where the tests take a sample. It takes minutes a chip.
compile-kernels: install
	$(BIN)/python -m tests.kernels.compile_kernels $(or $(ARGS),80 86 89 90 100)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: install
	PATH="$(BIN):$$PATH" python -m grpc_tools.protoc -I . --python_out=. --grpc_python_out=. \
		--mypy_out=. --mypy_grpc_out=. $(PROTO)

# Triton must stay at the version that this torch's CUDA build pins, or the image will not build.
constraints:
	{ echo "# The tested versions. Written by 'make constraints'."; \
	  $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

.venv/.installed: pyproject.toml setup.py constraints.txt $(CSRC)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("specray needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
