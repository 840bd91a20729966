# CONTRIBUTING.md describes these targets.
PREFIX ?= /usr/local
LAB := integration/scripts/lab
NEED := integration/scripts/need

.PHONY: build install demo test quick lint

build:
	@$(NEED) gcc libc6-dev libseccomp-dev
	cargo build --release --locked -p containerd-shim-rust

# `install` unlinks the old file first, so running shims keep theirs.
install: build
	install -D -m 755 -t $(DESTDIR)$(PREFIX)/bin $$($(LAB) built release)/containerd-shim-rust-v2

demo: build
	@$(LAB) demo

test: build
	cargo test --locked
	@$(LAB) test

# One containerd, no guest, no optimisation. For some tests only: make quick ONLY=stdio
quick:
	@$(LAB) quick $(ONLY)

lint:
	@$(LAB) packages
	@$(NEED) shellcheck
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck .ci/run integration/scripts/*
