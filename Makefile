# Every target sets up what it needs in .venv, or in .venv-clients.
PYTHON ?= python3
BIN := .venv/bin
PY := $(BIN)/python
CLIENTS_PY := .venv-clients/bin/python
MINGW := x86_64-w64-mingw32-gcc

C_SOURCES := $(shell find csrc -name '*.c')
C_HEADERS := $(shell find csrc -name '*.h')
C_CORE := $(filter-out csrc/bindings/% csrc/python/%,$(C_SOURCES))
C_TESTS := $(wildcard tests/c/*.c)
TEST_HEADERS := $(wildcard tests/c/*.h tests/fuzz/*.h)
C_FILES := $(shell find csrc tests -name '*.[ch]')
C_FLAGS := -std=c11 -D_DEFAULT_SOURCE -Icsrc -pthread -Wall -Wextra -Wvla -Wshadow -Werror
SANITIZE := -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
PYTHON_INCLUDES = $(shell $(PY) -c 'import numpy, sysconfig; \
	print("-isystem", sysconfig.get_path("include"), "-isystem", numpy.get_include())')
PYTHON_FLAGS = -DPy_LIMITED_API=0x030B0000 $(PYTHON_INCLUDES)
objects = $(patsubst %.c,build/$(1)/%.o,$(2))

FUZZ_TARGETS := onnx tosa copy
FUZZ_SECONDS ?= 600
FUZZ_SHARED := tests/c/random.c tests/c/naive_copy.c \
	$(filter $(addprefix csrc/,core/% tensor/% onnx/% tosa/%),$(C_CORE))

SANITIZED_PACKAGE := build/sanitized/lowerkit
SANITIZED_TESTS ?= tests/hardening/inject_faults.py tests/engine/test_to_numpy.py \
	tests/onnx_export/test_graph_bytes.py \
	tests/engine/test_pack.py tests/stream/test_writer.py tests/arm/test_splice.py \
	tests/onnx_edit/test_storage.py tests/opset13/test_nodes.py tests/opset13/test_tables.py \
	tests/nnapi/test_refusals.py tests/nnapi/test_graphs.py tests/nnapi/test_scripts.py \
	tests/map/test_eager.py tests/map/test_bad_input.py
# These measure memory, or take long outside our C.
UNSANITIZED := above_4_gib or above_2_gb or leak_no_objects or even_imported or newer_schema or \
	moves_outside

.PHONY: demo test test-c test-neon test-sanitized test-rounds test-packages portability fuzz
.PHONY: test-wheel matrix fingerprints clients bench-clients dist lint format bench build clean
.PRECIOUS: .venv/has-% build/sanitized/%.o build/fuzz/%.o build/replay-% build/fuzzer-%

demo: build $(if $(MODEL),.venv/has-hub)
	$(PY) -m benchmarks.demo $(MODEL) $(ARGS)

test: build .venv/has-test .venv/has-hub
	$(PY) -m pytest -n 2 --dist worksteal $(ARGS)

# The leak tests, with all of their rounds.
test-rounds: build .venv/has-test
	LOWERKIT_TEST_SWEEP=1 LOWERKIT_TEST_ROUNDS=1000 $(PY) -m pytest tests/hardening/test_rounds.py $(ARGS)

# The long runs of the seeded random tests.
.PHONY: sweep sweep-export sweep-fixes sweep-lowering sweep-onnx-io sweep-opset13 sweep-slow
sweep: sweep-export sweep-fixes sweep-lowering sweep-onnx-io sweep-opset13 sweep-slow

# The single tests that take too long for `make test`.
sweep-slow: build .venv/has-test .venv/has-hub
	LOWERKIT_TEST_SWEEP=1 $(PY) -m pytest -n 2 --dist worksteal -m sweep $(ARGS)

# Every sample, architecture and random graph, of which `make test` takes a few.
sweep-export: build .venv/has-test .venv/has-hub
	LOWERKIT_TEST_SWEEP=1 $(PY) -m pytest -n 2 --dist worksteal tests/export $(ARGS)

# Every operator's samples through the default exporter. ARGS=--stock leaves the fixes out.
sweep-fixes: build .venv/has-test .venv/has-hub
	LOWERKIT_TEST_SWEEP=1 $(PY) -m pytest tests/onnx_fixes/test_networks.py
	PYTHONPATH=tests $(PY) -m onnx_fixes.samples $(ARGS)

# ExecuTorch's own tests, with stock and with lowerkit. ARGS="--every 1" takes all of them.
sweep-lowering: build .venv/has-test .venv/has-hub .venv/has-sweep
	LOWERKIT_TEST_SWEEP=1 $(PY) -m pytest -n 2 --dist worksteal tests/lowering
	PYTHONPATH=tests $(PY) -m lowering.shipped $(ARGS)

# onnx's test models and damaged copies, with stock and with lowerkit. ARGS=FOLDER takes others.
sweep-onnx-io: build .venv/has-test
	PYTHONPATH=tests $(PY) -m onnx_io.corpus $(ARGS)

# Random traced graphs beside stock. ARGS="COUNT FIRST_SEED" picks others than the first 5,000.
sweep-opset13: build .venv/has-test
	LOWERKIT_TEST_SWEEP=1 $(PY) -m pytest tests/opset13/test_results.py
	PYTHONPATH=tests $(PY) -m opset13.graphs $(ARGS)

# The bindings' tests and the injected faults, on a copy of the package with a sanitized extension.
# Python itself is not sanitized, so the run-time library must be loaded first, and the C++ one
# with it, or torch's exceptions would stop it. The hosts leak at exit.
test-sanitized: build/sanitized/_C.abi3.so build .venv/has-test
	@rm -rf $(SANITIZED_PACKAGE) && cp -r python/lowerkit $(SANITIZED_PACKAGE)
	@cp $< $(SANITIZED_PACKAGE)
	@PYTHONPATH=$(abspath $(dir $(SANITIZED_PACKAGE))) PYTHONMALLOC=malloc \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2:quarantine_size_mb=64 \
	$(PY) -m pytest -p hardening.sanitized --capture=sys -k 'not ($(UNSANITIZED))' \
		$(SANITIZED_TESTS) $(ARGS)

dist: .venv/has-packaging
	$(PY) -m build

test-packages: .venv/has-test .venv/has-packaging
	$(PY) -m pytest tests/packages $(ARGS)

test-wheel: .venv/has-test .venv/has-packaging
	$(PY) -m pytest tests/packages -k wheel -p no:cacheprovider

# The tests against other releases of the hosts. ARGS=--help lists the options.
matrix: build
	$(PY) tools/matrix.py $(ARGS)

# How another environment's hosts differ where a hook checks them. ARGS is the path of its python.
fingerprints: build .venv/has-test
	@$(PY) tools/fingerprints.py $(ARGS)

# optimum's own command, with stock and with lowerkit, on three models from the hub.
clients: .venv-clients/has-lowerkit
	$(CLIENTS_PY) -m pytest --noconftest tests/clients $(ARGS)

bench-clients: .venv-clients/has-lowerkit
	$(CLIENTS_PY) -m benchmarks.clients $(ARGS)

bench: build .venv/has-bench
	$(PY) -m benchmarks $(ARGS)

build: .venv/has-lowerkit

# The C core's own tests, on each tier that this processor runs, and the fuzzers' corpus.
test-c: build/core-tests $(FUZZ_TARGETS:%=replay-%)
	$<

replay-%: build/replay-%
	@$< tests/fuzz/corpus/$*/*

# Needs Debian's clang and libclang-rt-14-dev. New inputs and failing ones go to build/found.
fuzz: $(FUZZ_TARGETS:%=fuzz-%)

fuzz-%: build/fuzzer-%
	@mkdir -p build/found/$*
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=30 -entropic_scale_per_exec_time=1 \
		-artifact_prefix=build/found/$*- $(ARGS) build/found/$* tests/fuzz/corpus/$*

# Needs Debian's gcc-aarch64-linux-gnu and qemu-user. LeakSanitizer cannot run under qemu.
test-neon: build/core-tests-aarch64
	ASAN_OPTIONS=detect_leaks=0 qemu-aarch64 -L /usr/aarch64-linux-gnu $< neon

# Nothing that only Linux has is used without a fallback: the core links for Windows, which needs
# Debian's gcc-mingw-w64-x86-64-win32, and compiles with POSIX alone. The bindings include no header
# beyond C's, Python's and NumPy's, and mypy knows what Python lacks on other systems.
portability: build/windows/core.dll .venv/has-lint
	@$(CC) $(C_FLAGS) -U_DEFAULT_SOURCE -U__linux__ -D_POSIX_C_SOURCE=200809L -fsyntax-only \
		$(filter-out csrc/opset/% csrc/tensor/kernels/%,$(C_CORE))
	@! grep -r '#include <' csrc/bindings csrc/python | \
		grep -vE '<(Python|structmember|numpy/.*|std.*|string|errno|float|math)\.h>'
	$(PY) -m mypy --platform win32 --cache-dir .mypy_cache/win32

lint: .venv/has-lint $(C_SOURCES:%.c=build/lint/%.o)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PY) -m mypy
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: .venv/has-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix --exit-zero --silent .
	@$(BIN)/clang-format -i $(C_FILES)

clean:
	rm -rf build .venv*/has-lowerkit python/lowerkit/*.so

$(PY):
	$(PYTHON) -m venv .venv

.venv/has-%: requirements/%.txt requirements/torch.txt requirements/demo.txt | $(PY)
	$(PY) -m pip install --quiet -r requirements/torch.txt
	$(PY) -m pip install --quiet -r $<
	touch $@

.venv/has-lowerkit: setup.py pyproject.toml $(C_SOURCES) $(C_HEADERS) .venv/has-demo
	$(PY) -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

.venv-clients/has-optimum: requirements/clients/optimum.txt requirements/torch.txt requirements/demo.txt
	$(PYTHON) -m venv $(@D)
	$(CLIENTS_PY) -m pip install --quiet -r requirements/torch.txt
	$(CLIENTS_PY) -m pip install --quiet -r $<
	touch $@

.venv-clients/has-lowerkit: setup.py pyproject.toml $(C_SOURCES) $(C_HEADERS) .venv-clients/has-optimum
	$(CLIENTS_PY) -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

build/lint/%.o: %.c $(C_HEADERS) .clang-tidy | .venv/has-lint
	@mkdir -p $(@D)
	@echo "clang-tidy and -Werror: $<"
	@$(BIN)/clang-tidy --quiet $< -- $(C_FLAGS) $(PYTHON_FLAGS)
	@$(CC) $(C_FLAGS) $(PYTHON_FLAGS) -O3 -c $< -o $@

build/sanitized/%.o: %.c $(C_HEADERS) $(TEST_HEADERS)
	@mkdir -p $(@D)
	@$(CC) $(C_FLAGS) $(SANITIZE) $(EXTRA) -fPIC -c $< -o $@

build/sanitized/csrc/bindings/%.o build/sanitized/csrc/python/%.o: \
	EXTRA = $(PYTHON_FLAGS) -finstrument-functions
build/sanitized/tests/hardening/%.o: EXTRA = $(PYTHON_INCLUDES)
$(call objects,sanitized,$(filter-out $(C_CORE),$(C_SOURCES)) tests/hardening/faults.c): | .venv/has-demo

build/sanitized/_C.abi3.so: $(call objects,sanitized,$(C_SOURCES) tests/hardening/faults.c)
	@$(CC) $(SANITIZE) -shared -pthread -Wl,-Bsymbolic $^ -lm -o $@ \
		$$(nm $(lastword $^) | sed -n 's/.* T __wrap_/-Wl,--wrap=/p')

build/windows/%.o: %.c $(C_HEADERS)
	@mkdir -p $(@D)
	@$(MINGW) $(filter-out -pthread,$(C_FLAGS)) -c $< -o $@

build/windows/core.dll: $(call objects,windows,$(C_CORE))
	@$(MINGW) -shared $^ -o $@

build/fuzz/%.o: %.c $(C_HEADERS) $(TEST_HEADERS)
	@mkdir -p $(@D)
	@clang $(C_FLAGS) $(SANITIZE) $(EXTRA) -c $< -o $@

# Coverage of the oracle's loops would only slow the fuzzer.
build/fuzz/csrc/%.o: EXTRA := -fsanitize=fuzzer-no-link
build/fuzz/csrc/tensor/kernels/%.o: EXTRA += -fno-sanitize-coverage=trace-cmp

build/core-tests: $(call objects,sanitized,$(C_TESTS) $(C_CORE))
	@$(CC) $(SANITIZE) -pthread $^ -lm -o $@

build/replay-%: $(call objects,sanitized,tests/fuzz/%.c tests/fuzz/replay.c $(FUZZ_SHARED))
	@$(CC) $(SANITIZE) -pthread $^ -lm -o $@

build/fuzzer-%: $(call objects,fuzz,tests/fuzz/%.c $(FUZZ_SHARED))
	@clang $(SANITIZE) -fsanitize=fuzzer -pthread $^ -lm -o $@

build/core-tests-aarch64: $(C_TESTS) $(C_CORE) $(C_HEADERS) $(TEST_HEADERS)
	@mkdir -p $(@D)
	@aarch64-linux-gnu-gcc $(C_FLAGS) $(SANITIZE) $(C_TESTS) $(C_CORE) -lm -o $@
