PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
PYTHON ?= python3

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME := libferrogemm.so.1
RELEASE := $(abspath $(or $(CARGO_TARGET_DIR),target))/release
VENV := $(CURDIR)/.venv
C_FAMILY = $(shell find kernels include examples tests tools -regex '.*\.\(c\|h\|cpp\|hpp\|cuh\)' ! -name ferrogemm.h)

.PRECIOUS: $(VENV)/bin/pip
.PHONY: build run test test-torch lint format header report result-pages install wheel nvrtc

build: nvrtc
	cargo build --release --locked
	ln -sf libferrogemm.so $(RELEASE)/$(SONAME)
	install $(RELEASE)/libferrogemm.so bindings/python/ferrogemm/

run: build
	$(CC) -std=c99 -O2 -Iinclude examples/c/gemm.c -o $(RELEASE)/example -L$(RELEASE) -lferrogemm -ldl -Wl,-rpath,$(RELEASE)
	$(RELEASE)/example

test: build $(VENV)/requirements-dev.txt
	cargo test --release --locked
	PATH=$(RELEASE):$$PATH PYTHONPATH=$(CURDIR)/bindings/python $(VENV)/bin/pytest

# Adds the tests that `test` skips for lack of torch and transformers, a download of several GB.
test-torch: export FERROGEMM_TEST_MODEL ?= sentence-transformers/all-MiniLM-L6-v2
test-torch: $(VENV)/requirements-torch.txt
	$(MAKE) test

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

header: nvrtc
	FERROGEMM_WRITE_HEADER=1 cargo test --release --locked --test header

# Times this machine's card into results/.
report: build $(VENV)/requirements-torch.txt
	PYTHONPATH=$(CURDIR)/bindings/python $(VENV)/bin/python -m ferrogemm.bench --out results
	$(MAKE) result-pages

result-pages: build
	PYTHONPATH=$(CURDIR)/bindings/python $(PYTHON) tools/publish_results.py

# It builds only if need be, so that `make && sudo make install` does not build as root.
install: $(if $(and $(filter 0,$(shell id -u)),$(SUDO_USER),$(wildcard $(RELEASE)/ferrogemm)),,build)
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $(RELEASE)/ferrogemm
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" include/ferrogemm.h include/ferrogemm.hpp
	install -D -m 644 -t "$(DESTDIR)$(LIBDIR)" $(RELEASE)/libferrogemm.a
	install $(RELEASE)/libferrogemm.so "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libferrogemm.so"
	install -d "$(DESTDIR)$(LIBDIR)/pkgconfig"
	sed 's|@PREFIX@|$(abspath $(PREFIX))|; s|@LIBDIR@|$(abspath $(LIBDIR))|; s|@VERSION@|$(VERSION)|' \
		packaging/ferrogemm.pc.in > "$(DESTDIR)$(LIBDIR)/pkgconfig/ferrogemm.pc"

wheel: $(VENV)/requirements-dev.txt
	$(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir dist .

nvrtc:
	@PYTHON=$(PYTHON) scripts/fetch-nvrtc

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/requirements-%.txt: packaging/requirements-%.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	cp $< $@
