# Each target installs the Debian or Ubuntu packages that it lacks, and uses
# sudo only for that and for what must run as root. See docs/testing.md.

INSTALL := scripts/install-packages
AS_ROOT := $(CURDIR)/scripts/as-root

# What to test, and further flags for go test: make test PACKAGES=./verbs TESTFLAGS=-v
PACKAGES ?= ./...
TESTFLAGS ?=
# The guest's kernel for test/oldkernel, where apt has no Linux 6.1: see docs/testing.md.
export XROCE_OLDEST_KERNEL ?= 6.1
# Tests spin on both ends of a link, so packages take turns.
GO_TEST = go test -exec "'$(AS_ROOT)'" -p 1 -count=1

LINT_VERSION := v2.15.0
LINT_DIR := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/xroce/golangci-lint-$(LINT_VERSION)
LINT := $(LINT_DIR)/golangci-lint
NFPM_VERSION := v2.48.0
NFPM := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/xroce/nfpm-$(NFPM_VERSION)/nfpm
DIST ?= dist
C_FILES = $(shell find . -name '*.[ch]' -not -path './.git/*')
SHELL_FILES = .ci/run packaging/build-deb $(shell grep -rlE '^.(!.*bash| shellcheck shell=)' scripts)

.PHONY: build command library library-tools bench bench-congestion package cross demo test test-full test-modes soak fuzz test-tools generate check-modules check-generated bpf-tools lint linter format clean

build: command library

command:
	go build -o bin/xroce ./cmd/xroce

# What xroce run loads into programs.
library: library-tools
	scripts/build-libibverbs bin/lib

library-tools:
	@$(INSTALL) gcc libc6-dev binutils libibverbs-dev librdmacm-dev

package: $(NFPM) library-tools
	packaging/build-deb "$(NFPM)" "$(DIST)"

$(NFPM):
	GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

cross:
	CGO_ENABLED=0 GOARCH=arm64 go build -o bin/arm64/ ./cmd/xroce ./examples/...

demo: command
	@if "$(AS_ROOT)" true 2>/dev/null; then "$(AS_ROOT)" bin/xroce demo; else bin/xroce demo; fi

# See docs/performance.md: make bench BENCHFLAGS="-only stock"
bench: build
	@$(INSTALL) ucx-utils iperf3 perftest iproute2
	@scripts/softroce-vm --prepare
	go build -o bin/bench ./bench
	go build -o bin/bench-netconn ./bench/netconn
	$(CC) -O2 -Wall -o bin/bench-echo bench/echo/echo.c -libverbs -lrdmacm
	@"$(AS_ROOT)" bin/bench $(BENCHFLAGS)

# See docs/congestion.md: make bench-congestion BENCHFLAGS="-only incast"
bench-congestion: build
	go build -o bin/bench-congestion ./bench/congestion
	@"$(AS_ROOT)" bin/bench-congestion $(BENCHFLAGS)

test: test-tools
	$(GO_TEST) $(TESTFLAGS) $(PACKAGES)

test-full: test-tools cross
	@$(INSTALL) openmpi-bin libopenmpi-dev libgloo-dev g++ python3-pyverbs
	@scripts/prepare-distributions
	@KERNEL_SERIES=$(XROCE_OLDEST_KERNEL) scripts/softroce-vm --prepare
	@scripts/softroce-vm --prepare --driver siw
	$(GO_TEST) -tags full -timeout 60m $(TESTFLAGS) $(PACKAGES)
	$(if $(filter ./...,$(PACKAGES)),$(MAKE) test-modes)

# The other targets run these suites in native mode.
MODE_SUITES := ./test/transport ./test/safety ./test/programs

test-modes: test-tools
	XROCE_TEST_MODE=tc $(GO_TEST) -timeout 30m $(TESTFLAGS) $(MODE_SUITES)
	XROCE_TEST_MODE=tc $(GO_TEST) -tags full $(TESTFLAGS) ./test/loss
	XROCE_TEST_MODE=socket $(GO_TEST) -timeout 30m $(TESTFLAGS) $(MODE_SUITES)
	XROCE_TEST_MODE=socket $(GO_TEST) -tags full $(TESTFLAGS) ./test/loss

# See docs/testing.md: make soak SOAKTIME=1h; make fuzz FUZZTIME=10m FUZZ=Responder
SOAKTIME ?= 10m
FUZZTIME ?= 1m
FUZZ ?= .

soak:
	@$(INSTALL) nftables iproute2
	$(GO_TEST) -tags full -v -timeout 0 $(TESTFLAGS) ./test/soak -duration $(SOAKTIME)

fuzz:
	scripts/fuzz '$(FUZZTIME)' '$(FUZZ)' $(TESTFLAGS)

# The last line has sudo ask for a password now, and not amid the tests' output.
test-tools: library-tools
	@$(INSTALL) tshark tcpdump bpftool jq ethtool nftables iptables iproute2 perftest rdmacm-utils ibverbs-utils
	@$(INSTALL) qperf iperf3 fio infiniband-diags ucx-utils libfabric-bin
	@scripts/softroce-vm --prepare
	@go mod download
	@"$(AS_ROOT)" true

generate: bpf-tools
	go generate ./bpf ./internal/roce/responder

check-modules:
	go mod tidy -diff

check-generated: bpf-tools
	scripts/check-generated

bpf-tools:
	@$(INSTALL) clang-19 llvm-19 libbpf-dev linux-libc-dev

lint: linter library-tools
	@$(INSTALL) clang-format-19 shellcheck
	go vet -tags full ./...
	$(LINT) run ./...
	clang-format-19 --dry-run --Werror $(C_FILES)
	shellcheck $(SHELL_FILES)

format: linter
	@$(INSTALL) clang-format-19
	$(LINT) fmt ./...
	clang-format-19 -i $(C_FILES)

linter: $(LINT)

$(LINT):
	GOBIN=$(LINT_DIR) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

clean:
	rm -rf bin dist
