PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SOURCES := codegen gradsmith opspecs templates tests benchmarks examples
STAGE := build/typecheck/gradsmith
PYTEST := -m pytest -n 2 --dist loadfile
TORCH_VENV ?= build/torch-$(TORCH)

.PHONY: demo test test-slow test-torch test-kernels test-triton test-asan test-graphnet torch-api sweep verify fuzz codegen codegen-aten codegen-fused lint bench chart

demo: codegen
	$(BIN)/python examples/demo.py

# The two workers would otherwise spin on each other's cores. Tests of threads set their own count.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m slow

# The tests on another version of torch, which gets an environment and a cache of its own.
test-torch:
	@test -n "$(TORCH)" || { echo "Set TORCH to a version of torch, such as TORCH=2.16.0."; exit 1; }
	test -x $(TORCH_VENV)/bin/python || $(PYTHON) -m venv $(TORCH_VENV)
	sed 's/^torch==.*/torch==$(TORCH)/' constraints.txt > $(TORCH_VENV)/constraints.txt
	$(TORCH_VENV)/bin/python -m pip install --quiet --constraint $(TORCH_VENV)/constraints.txt --editable '.[test]'
	GRADSMITH_CACHE=$(abspath $(TORCH_VENV))/cache $(TORCH_VENV)/bin/python $(PYTEST)

test-kernels: $(READY)
	GRADSMITH_DRAWN_FORMULAS=300 $(BIN)/python -m pytest tests/native/test_kernels.py tests/native/test_drawn_formulas.py

# The Triton kernels of many formulas: run in the interpreter, and compiled for three GPUs.
test-triton: export GRADSMITH_DRAWN_FORMULAS ?= 200
test-triton: $(READY)
	GRADSMITH_BACKEND=triton TRITON_INTERPRET=1 $(BIN)/python -m pytest \
		$(addprefix tests/gpu/,kernel_tests.py native_node_tests.py traffic_tests.py formula_tests.py shared_case_tests.py)
	$(BIN)/python -m pytest tests/gpu/compilation_tests.py

# Python itself is not instrumented, so the sanitizer's runtime must be loaded first.
test-asan: $(READY)
	CXXFLAGS="-fsanitize=address -O1" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest tests/native/test_kernels.py

# Records the private names and ATen schemas of the installed torch as the expected ones.
torch-api: $(READY)
	$(BIN)/python -m tests.internals.torch_api

sweep: $(READY)
	$(BIN)/python -m tests.rules.sweep

verify: $(READY)
	$(BIN)/gradsmith verify generated/fused
	$(BIN)/gradsmith verify generated/aten

test-graphnet: $(READY)
	@test -d "$(GRAPHNET)/samples" || { echo "Set GRAPHNET to a checkout of PaddlePaddle/GraphNet."; exit 1; }
	GRAPHNET="$(GRAPHNET)" $(BIN)/python -m pytest tests/extract/test_graphnet.py

fuzz: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt atheris
	$(BIN)/python -m tests.codegen.formula.fuzz build/fuzz -artifact_prefix=build/ -max_len=600 -timeout=60 -max_total_time=900

codegen: $(READY)
	@$(MAKE) --no-print-directory -j2 codegen-aten codegen-fused

codegen-aten:
	@$(BIN)/gradsmith generate opspecs/aten -o generated/aten --namespace gradsmith_aten

codegen-fused:
	@$(BIN)/gradsmith generate opspecs/fused -o generated/fused --namespace gradsmith

# mypy and import-linter resolve the mapped directories only in their installed layout, so they read a staged copy.
lint: $(READY)
	$(BIN)/black --check --quiet --diff $(SOURCES) generated
	$(BIN)/ruff check $(SOURCES)
	@rm -rf $(STAGE) && mkdir -p $(STAGE)
	@cp -rp gradsmith/. codegen generated opspecs templates $(STAGE)
	cd $(dir $(STAGE)) && $(abspath $(BIN))/lint-imports $(CURDIR)/pyproject.toml
	cd $(dir $(STAGE)) && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml gradsmith

bench: $(READY)
	$(BIN)/python -m benchmarks

chart: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt matplotlib
	$(BIN)/python -m benchmarks.chart

$(READY): pyproject.toml constraints.txt
	@test -x $(BIN)/python || $(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("gradsmith needs Python 3.14 or later. Name it with PYTHON=python3.14.")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
	$(BIN)/python -m compileall -q codegen generated gradsmith
	touch $@
