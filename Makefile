PREFIX ?= /usr/local
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
LDFLAGS := -s -w -X github.com/envworker/envworker/internal/version.Version=$(VERSION)
LINT := go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.16.0
export CGO_ENABLED := 0

# Sandboxes need root. Building does not, so only those steps use sudo.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo -E env "PATH=$(PATH):/usr/sbin:/sbin")
# e2e runs a Go test as root, on the binaries in bin/.
e2e = ENVWORKER_BIN="$(CURDIR)/bin" go test -count=1 $(if $(SUDO),-exec '$(SUDO)')

.PHONY: build install run test bench lint linux

build:
	go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

install: build
	$(if $(DESTDIR),,$(SUDO)) install -D -m 755 -t "$(DESTDIR)$(PREFIX)/bin" bin/envworker bin/envworker-guest bin/envworker-shim

run: linux build
	@$(SUDO) scripts/packages.sh run
	$(SUDO) bin/envworker dev

test: linux build .cache/debian.tar e2e/npm/node_modules
	$(e2e) -timeout 12m -parallel 6 ./...

# make bench ARGS=-h lists the jobs.
bench: linux build .cache/debian.tar | test-packages
	@$(SUDO) scripts/packages.sh docker
	go build -ldflags '-s -w' -o .cache/bench/ ./bench/...
	@$(SUDO) env ENVWORKER_BIN="$(CURDIR)/bin" .cache/bench/bench $(ARGS)

# A cache of its own keeps another clone's findings, which name files by their full paths, out of this one's.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.cache/lint-results
lint:
	go mod tidy -diff
	go vet -tags deploy,soak,vm ./...
	GOOS=darwin go vet ./cmd/envworker
	$(LINT) run --build-tags deploy,soak,vm

linux:
	@test "$$(uname)" = Linux || { echo "Sandboxes need Linux. Here, run: docker compose -f deploy/compose.yaml up"; exit 1; }
	@test -z '$(SUDO)' || command -v sudo >/dev/null || { echo "Sandboxes need root: run this as root, or install sudo."; exit 1; }

.PHONY: test-packages
test-packages: linux
	@$(SUDO) scripts/packages.sh test

.cache/debian.tar: | test-packages
	mkdir -p .cache
	$(SUDO) scripts/debian-root.sh $@

e2e/npm/node_modules: e2e/npm/package.json | test-packages
	npm install --prefix e2e/npm --no-audit --no-fund --ignore-scripts
	touch $@

# For a smaller run, or another: make soak SESSIONS=20 SEED=7
SESSIONS ?= 200
SEED ?= 1
.PHONY: soak
soak: linux build .cache/debian.tar
	$(e2e) -tags soak -timeout 1h -v ./e2e -run '^TestSoak$$' -soak.sessions $(SESSIONS) -soak.seed $(SEED)

# --- Releases, and the tests that need heavy tools. See docs/deploy.md.

DIST := dist
ARCHES := amd64 arm64
DISTFLAGS := -trimpath
.PHONY: dist test-deploy test-vm docker-packages

dist:
	mkdir -p "$(DIST)" && rm -f "$(DIST)"/envworker_*
	for arch in $(ARCHES); do \
		GOOS=linux GOARCH=$$arch go build $(DISTFLAGS) -ldflags '$(LDFLAGS)' -o .cache/$$arch/ ./cmd/... && \
		scripts/package.sh '$(VERSION)' $$arch .cache/$$arch "$(DIST)" || exit; \
	done
	cd "$(DIST)" && sha256sum envworker_* >SHA256SUMS

test-deploy test-vm: PATH := $(CURDIR)/.cache/tools/bin:$(PATH)

# The tests that only the deploy tag has.
test-deploy: linux build .cache/base.tar .cache/tools
	$(e2e) -timeout 30m -tags deploy -v ./... -run "$$(scripts/tests-in.sh $$(git grep -l '^//go:build.*deploy' -- '*_test.go'))"

test-vm: linux build .cache/base.tar .cache/tools .cache/debian.tar .cache/vm.ext4
	$(SUDO) scripts/test-vm.sh $(SUITES)

docker-packages: linux
	@$(SUDO) scripts/packages.sh docker

.cache/base.tar: Dockerfile scripts/deploy-systems.sh | docker-packages
	mkdir -p .cache
	$(SUDO) scripts/deploy-systems.sh base .cache

.cache/vm.ext4: scripts/deploy-systems.sh | docker-packages
	mkdir -p .cache
	$(SUDO) scripts/packages.sh vm
	$(SUDO) scripts/deploy-systems.sh vm .cache

.cache/tools:
	@command -v micromamba >/dev/null || { echo "Install micromamba: these tests take Kubernetes, Helm, Compose and SeaweedFS from conda-forge."; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge \
		kubernetes-server kubernetes-client kubernetes-helm etcd docker-compose seaweedfs
