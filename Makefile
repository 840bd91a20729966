# CONTRIBUTING.md describes these targets.
PREFIX ?= /usr/local
LAB := integration/scripts/lab
NEED := integration/scripts/need

.PHONY: build install dist demo test quick soak bench lint

build:
	@$(NEED) gcc libc6-dev libseccomp-dev
	cargo build --release --locked -p containerd-shim-rust

# `install` unlinks the old file first, so running shims keep theirs.
install: build
	install -D -m 755 -t $(DESTDIR)$(PREFIX)/bin $$($(LAB) built release)/containerd-shim-rust-v2
	install -D -m 755 -t $(DESTDIR)$(PREFIX)/bin $$($(LAB) built release)/rust-shimctl

dist: build
	@$(NEED) jq
	packaging/dist $$($(LAB) built release) dist

demo soak bench: build
	@$(LAB) $@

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
	shellcheck .ci/run integration/scripts/* packaging/dist packaging/notices packaging/debian/prerm
