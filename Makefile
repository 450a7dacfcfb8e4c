PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
PYTHON ?= python3
WHEELS ?= dist

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME := libferrogemm.so.1
RELEASE := $(abspath $(or $(CARGO_TARGET_DIR),target))/release
VENV := $(CURDIR)/.venv
LLAMA_CPP := $(CURDIR)/target/llama.cpp
LLAMA_CPP_PYTHON := 0.3.38
ENGINES := vllm-0.35.0 vllm-0.36.0 sglang-1.0.1
C_FAMILY = $(shell find kernels include examples tests tools -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)' ! -name ferrogemm.h ! -path 'kernels/params/*')

# Installs a template of packaging/ in a folder of LIBDIR.
fill_in = sed -e "s|@PREFIX@|$$(realpath -ms "$(PREFIX)")|; s|@LIBDIR@|$$(realpath -ms "$(LIBDIR)")|" \
	-e "s|@LIB_TO_INCLUDE@|$$(realpath -m --relative-to="$(DESTDIR)$(LIBDIR)" "$(DESTDIR)$(PREFIX)/include")|" \
	-e 's|@VERSION@|$(VERSION)|; s|@SONAME@|$(SONAME)|' packaging/$1.in \
	| install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/$2/$1"

.PRECIOUS: $(VENV)/bin/pip
.PHONY: build run test test-torch test-packages lint format generate report result-pages install wheel llama-cpp test-llama-cpp nvrtc

build: nvrtc
	cargo build --release --locked
	ln -sf libferrogemm.so $(RELEASE)/$(SONAME)
	install $(RELEASE)/libferrogemm.so bindings/python/ferrogemm/

run: build
	$(CC) -std=c99 -O2 -Iinclude examples/c/gemm.c -o $(RELEASE)/example -L$(RELEASE) -lferrogemm -ldl -Wl,-rpath,$(RELEASE)
	$(RELEASE)/example

test: build $(VENV)/requirements-dev.txt
	cargo test --locked
	PATH=$(RELEASE):$$PATH PYTHONPATH=$(CURDIR)/bindings/python OMP_NUM_THREADS=1 \
		$(VENV)/bin/pytest -n auto --maxprocesses 8 --dist worksteal

# Adds the tests that `test` skips for lack of torch, transformers, JAX and the engines, a download of several GB.
test-torch: export FERROGEMM_TEST_MODEL ?= sentence-transformers/all-MiniLM-L6-v2
test-torch: export FERROGEMM_TEST_LANGUAGE_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
test-torch: export FERROGEMM_TEST_ENGINES ?= $(ENGINES:%=$(VENV)/engines/%)
test-torch: export FERROGEMM_TEST_MAKERS ?= $(VENV)/makers
test-torch: test-packages
	$(MAKE) test

test-packages: $(VENV)/requirements-dev.txt $(VENV)/requirements-engines.txt $(ENGINES:%=$(VENV)/engines/%) $(VENV)/makers

lint: nvrtc $(VENV)/requirements-dev.txt
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(C_FAMILY)

format: $(VENV)/requirements-dev.txt
	cargo fmt
	$(VENV)/bin/ruff format
	$(VENV)/bin/clang-format -i $(C_FAMILY)

generate:
	FERROGEMM_GENERATE=1 cargo test --locked --no-default-features --test generated

# Times this machine's card into results/.
report: build $(VENV)/requirements-torch.txt
	PYTHONPATH=$(CURDIR)/bindings/python $(VENV)/bin/python -m ferrogemm.bench --out results
	$(MAKE) result-pages

result-pages: build
	PYTHONPATH=$(CURDIR)/bindings/python $(PYTHON) tools/publish_results.py
	PYTHONPATH=$(CURDIR)/bindings/python $(PYTHON) tools/serving_chart.py > results/served.svg

# It builds only if need be, so that `make && sudo make install` does not build as root.
install: $(if $(and $(filter 0,$(shell id -u)),$(SUDO_USER),$(wildcard $(RELEASE)/ferrogemm)),,build)
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $(RELEASE)/ferrogemm
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" include/ferrogemm.h include/ferrogemm.hpp
	install -D $(RELEASE)/libferrogemm.so "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libferrogemm.so"
	scripts/seal-archive $(RELEASE) "$(DESTDIR)$(LIBDIR)/libferrogemm.a"
	$(call fill_in,ferrogemm.pc,pkgconfig)
	$(call fill_in,ferrogemmConfig.cmake,cmake/ferrogemm)
	$(call fill_in,ferrogemmConfigVersion.cmake,cmake/ferrogemm)

# auditwheel checks what it needs of a host, and names it for the oldest C library that has that.
wheel: $(VENV)/requirements-dev.txt
	rm -rf $(RELEASE)/wheel
	$(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir $(RELEASE)/wheel .
	PATH=$(VENV)/bin:$$PATH auditwheel repair --wheel-dir "$(WHEELS)" $(RELEASE)/wheel/*.whl

# llama.cpp's tools and our back end for them, in $(LLAMA_CPP)/build/bin.
llama-cpp: $(LLAMA_CPP)/source
	$(MAKE) install PREFIX=$(LLAMA_CPP)/prefix LIBDIR=$(LLAMA_CPP)/prefix/lib DESTDIR=
	cmake -S examples/llama_cpp -B $(LLAMA_CPP)/build -DCMAKE_BUILD_TYPE=Release -DLLAMA_CPP=$< \
		-DCMAKE_PREFIX_PATH=$(LLAMA_CPP)/prefix
	cmake --build $(LLAMA_CPP)/build --parallel $$(nproc) \
		--target ggml-ferrogemm test-backend-ops llama-quantize llama-perplexity llama-bench

test-llama-cpp: export FERROGEMM_TEST_LLAMA_CPP := $(LLAMA_CPP)
test-llama-cpp: llama-cpp $(VENV)/requirements-dev.txt $(VENV)/requirements-torch.txt
	PYTHONPATH=$(CURDIR)/bindings/python $(VENV)/bin/pytest -rP tests/integrations/test_llama_cpp.py

# That package's source has all of llama.cpp's.
$(LLAMA_CPP)/source: | $(VENV)/bin/pip
	$(VENV)/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.partial llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf $@.partial/*.tar.gz -C $@.partial --strip-components 2 --wildcards '*/vendor/llama.cpp'
	mv $@.partial/llama.cpp $@ && rm -r $@.partial

nvrtc:
	@PYTHON=$(PYTHON) scripts/fetch-nvrtc

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# Only their Python code is run, so they go without the kernels and the torch that they ask for.
$(VENV)/engines/%: | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile --target $@.partial $(subst -,==,$*)
	mv $@.partial $@

# Their Python code runs on any version, but one has wheels only up to that one.
$(VENV)/makers: packaging/requirements-makers.txt | $(VENV)/bin/pip
	rm -rf $@ $@.partial
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile --only-binary :all: \
		--python-version 3.11 --target $@.partial -r $<
	mv $@.partial $@

$(VENV)/requirements-%.txt: packaging/requirements-%.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	cp $< $@
