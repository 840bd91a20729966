# CONTRIBUTING.md describes these targets.
PREFIX ?= /usr/local
LAB := integration/scripts/lab
NEED := integration/scripts/need
# Where an amd64 machine builds for arm64.
ARM64 ?= $(if $(filter x86_64,$(shell uname -m)),$(or $(CARGO_TARGET_DIR),target)/arm64)

.PHONY: build install dist demo test test-all quick soak bench lint

build:
	@$(NEED) gcc libc6-dev
	cargo build --release --locked -p containerd-shim-rust

# `install` unlinks the old file first, so running shims keep theirs.
install: build
	install -D -m 755 -t $(DESTDIR)$(PREFIX)/bin $$($(LAB) built release)/containerd-shim-rust-v2
	install -D -m 755 -t $(DESTDIR)$(PREFIX)/bin $$($(LAB) built release)/rust-shimctl

# For this machine's architecture alone: make dist ARM64=
dist: build
	@$(NEED) jq rpm
	$(if $(ARM64),integration/scripts/cargo-arm64 build --release -p containerd-shim-rust --target-dir $(ARM64))
	packaging/dist $$($(LAB) built release) dist $(if $(ARM64),arm64=$(ARM64)/aarch64-unknown-linux-gnu/release)

demo soak bench: build
	@$(LAB) $@

test test-all: build
	@$(LAB) packages
	cargo test --locked
	@$(LAB) $@

# One containerd, no guest, no optimisation. For some tests only: make quick ONLY=stdio
quick:
	@$(LAB) quick $(ONLY)

lint:
	@$(LAB) packages
	@$(NEED) shellcheck
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck .ci/run integration/scripts/* packaging/dist packaging/notices packaging/before-removal
