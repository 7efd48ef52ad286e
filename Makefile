PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := $(foreach name,docker verifiers swe-rex,.tools/envs/$(name)/installed)
FRAMEWORKS := $(foreach name,harbor inspect mini-swe-agent verifiers,.tools/envs/$(name)/installed)
DOWNLOAD = $(BIN)/python -m pip download --quiet --disable-pip-version-check \
	--dest $(@D) --requirement $< --constraint $(<:.txt=.lock)
LOCKED := $(wildcard tests/environments/*.txt) tests/installs/requirements.txt
FOR_TEST_IMAGE := --only-binary :all: --python-version 3.11 $(foreach glibc,2014 _2_28 _2_34,\
	--platform manylinux$(glibc)_$(subst arm64,aarch64,$(shell uname -m)))

export PATH := $(PATH):$(CURDIR)/.tools/compose/bin
export ANYRUNTIME_STORE_DIR := $(CURDIR)/.tools/store

# ENGINE says where the tests and the benchmark run: on your `own` Docker engine, on a `throwaway`
# one, which needs root, or on `either`, which is the throwaway one where that can be started.
ON_own :=
ON_throwaway := tests/engines/run.sh
ON_either := tests/engines/run.sh --or-own
ON_ENGINE = $(if $(filter own throwaway either,$(ENGINE)),$(ON_$(ENGINE)),\
	$(error ENGINE must be own, throwaway or either))

.PHONY: probe test test-quick test-engines test-podman lint bench soak
.PHONY: images compose engine wheels frameworks

# Where no test image could be made, bubblewrap pulls its default one.
probe: images compose
	$(BIN)/runtime probe --image anyruntime-test:debian
	@[ -e .tools/images/debian.tar ] || ! command -v bwrap >/dev/null || $(BIN)/runtime probe bubblewrap

# For example: make test ARGS="-m docker"
test: ENGINE = own
test: images compose wheels frameworks
	$(ON_ENGINE) $(BIN)/pytest --numprocesses 4 --maxschedchunk 1 $(ARGS)

# About a minute. It needs only .venv, and its tests are aimed at an engine that is not there.
test-quick: $(INSTALLED)
	DOCKER_HOST=unix://$(CURDIR)/no-engine.sock $(BIN)/pytest --quick --numprocesses 3 $(ARGS)

# The conformance checks on each kind of Docker engine. All but your own need root.
test-engines: images compose engine
	$(BIN)/pytest --numprocesses 2 --maxschedchunk 1 tests/engines/test_conformance.py $(ARGS)

# The bubblewrap backend as an ordinary user: the whole matrix with subordinate ids, and its own
# tests without. It needs root, to become that user.
.PHONY: test-rootless
AS_USER = tests/bubblewrap/as-user.sh $(1) sh -c '$(BIN)/python runtimes/images/store.py && "$$@"' sh
test-rootless: images wheels frameworks
	$(call AS_USER) $(BIN)/pytest --numprocesses 3 --maxschedchunk 1 \
		-m 'bubblewrap and not docker' --ignore tests/project $(ARGS)
	$(call AS_USER,--no-ids) $(BIN)/pytest --numprocesses 3 -m 'not docker' tests/bubblewrap $(ARGS)

# On a throwaway Kubernetes, then on Podman. Both need root.
.PHONY: test-cluster bench-cluster kubernetes
test-cluster: images wheels kubernetes
	tests/cluster/run.sh $(BIN)/pytest --numprocesses 3 --maxschedchunk 1 tests/cluster $(ARGS)
	$(MAKE) test-podman

bench-cluster: images kubernetes
	tests/cluster/run.sh $(BIN)/python -m tests.benchmarks.kubernetes $(ARGS)

kubernetes:
	@tests/cluster/install.sh .tools/kubernetes

# On a throwaway Podman. It needs root, cgroup v1, nft, iptables and micromamba.
test-podman: images engine .tools/podman/installed
	tests/podman/service.sh run .tools/podman "anyruntime-test:debian anyruntime-test:busybox" \
		$(BIN)/pytest tests/podman $(ARGS)

# runc gets its libraries from where service.sh mounts them, which the rootless user can reach.
.tools/podman/installed:
	rm -rf $(@D)
	micromamba create --yes --quiet --override-channels --channel conda-forge \
		--prefix $(CURDIR)/$(@D) podman=5.8.2 patchelf
	$(@D)/bin/patchelf --force-rpath --set-rpath /var/cache/podman/lib $(@D)/bin/runc
	@touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache --no-logo

# For example: make bench ARGS="--only peers --write"
bench: ENGINE = either
bench: images compose wheels frameworks $(PEERS) .tools/swe-rex-wheels/fetched
	$(ON_ENGINE) $(BIN)/python -m tests.benchmarks.bench $(ARGS)

# For example: make soak BACKEND=bubblewrap ARGS="--sandboxes 50 --episodes 40 --seed 7"
# Each backend gets a process of its own, and runs even if the one before it has failed.
soak: ENGINE = either
soak: BACKEND = docker bubblewrap
soak: images
	code=0; $(foreach name,$(BACKEND),$(if $(filter docker,$(name)),$(ON_ENGINE)) \
		$(BIN)/python -m tests.benchmarks.soak $(name) $(ARGS) || code=1;) exit $$code

images: $(INSTALLED)
	@$(BIN)/python runtimes/images/make.py
	@$(BIN)/python runtimes/images/store.py

compose: $(INSTALLED)
	@$(BIN)/python runtimes/get_compose.py .tools/compose

engine:
	@tests/engines/install.sh

wheels: .tools/wheels/fetched

# Outside CI, the tests of one that cannot be installed are skipped.
frameworks: $(INSTALLED)
	@$(MAKE) --silent --keep-going $(FRAMEWORKS) || [ "$$CI" != true ]

# What the tests install in sandboxes, for this Python and for the test image's.
.tools/wheels/fetched: tests/installs/requirements.txt tests/installs/requirements.lock | $(INSTALLED)
	rm -rf $(@D)
	$(DOWNLOAD)
	$(DOWNLOAD) $(FOR_TEST_IMAGE)
	@touch $@

# SWE-ReX's server, for the benchmark's image.
.tools/swe-rex-wheels/fetched: tests/environments/swe-rex.txt tests/environments/swe-rex.lock | $(INSTALLED)
	rm -rf $(@D)
	$(DOWNLOAD) $(FOR_TEST_IMAGE)
	@touch $@

# Another project, in an environment of its own. It gets our Python, so that timings compare.
ENV_PYTHON = $(BIN)/python
.tools/envs/harbor/installed: ENV_PYTHON = $(or $(ANYRUNTIME_TEST_PYTHON312),3.12)
.tools/envs/%/installed: tests/environments/%.txt tests/environments/%.lock | $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --no-project --python $(ENV_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --requirements $< \
		--constraints $(<:.txt=.lock)
	@touch $@

# Pins all that those projects and the wheels depend on, as a new release can break them.
# One version must serve every Python, since pip also downloads for one that is not its own.
.PHONY: locks
locks: $(INSTALLED)
	$(foreach file,$(LOCKED),$(BIN)/uv pip compile --quiet --universal \
		--python-version $(if $(findstring harbor,$(file)),3.12,3.11) --no-header --no-annotate \
		--fork-strategy fewest --no-emit-package anyruntime \
		--output-file $(file:.txt=.lock) $(file) &&) true

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	@touch $@
