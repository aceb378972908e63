# "make" does what CI does. Tools are pinned here, and installed into .tools.
export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin
# Naming the shell makes older versions of make look programs up on that PATH.
SHELL := /bin/bash
.SHELLFLAGS := -eu -o pipefail -c

MODULES := . examples/monitored e2e bench
ROUNDS ?= 6
SEEDS ?= 100000

buf := github.com/bufbuild/buf/cmd/buf@v1.76.0
golangci-lint := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.16.0
protoc-gen-go := google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
protoc-gen-go-grpc := google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2
protoc-gen-grpc-gateway := github.com/grpc-ecosystem/grpc-gateway/v2/protoc-gen-grpc-gateway@v2.35.0
benchstat := golang.org/x/perf/cmd/benchstat@v0.0.0-20260929162123-406019bb8b68
PROTO_TOOLS := $(addprefix .tools/bin/,buf protoc-gen-go protoc-gen-go-grpc protoc-gen-grpc-gateway)

.PHONY: all test allocations e2e lint generate check-generated redis model fuzz bench soak
all: test allocations lint check-generated e2e

.tools/bin/%: Makefile
	GOBIN=$(CURDIR)/.tools/bin go install $($*)
	@touch $@

redis:
	@scripts/need "redis-server valkey-server" redis-server valkey-server valkey

# The race detector needs a C compiler. The two packages that mostly wait go first,
# beside the rest. Vetting is left to lint.
test: redis
	@scripts/need "cc gcc clang" build-essential
	GRPCLIMIT_NEED_REDIS=1 GOFLAGS="$$(go env GOFLAGS) -race" go test -vet=off -p 3 -parallel 4 ./registry/redisstore ./examples ./...
	go test -C examples/monitored -vet=off -race ./...

# The race detector spoils these counts, so they need a build of their own.
allocations:
	go test -vet=off -run Allocat ./keyfunc ./internal/store/memory ./interceptor

e2e: $(PROTO_TOOLS)
	@scripts/need "chromium chromium-browser google-chrome" chromium
	@scripts/need protoc protobuf-compiler "" protobuf
	@scripts/need nginx nginx "" nginx
	@/usr/bin/python3 -c 'import grpc' 2>/dev/null || scripts/need python3-grpcio python3-grpcio
	go test -C e2e -race ./...

lint: .tools/bin/golangci-lint .tools/bin/buf
	@unformatted=$$(git ls-files -co --exclude-standard '*.go' | xargs gofmt -l); test -z "$$unformatted" || { echo "gofmt: $$unformatted"; exit 1; }
	for module in $(MODULES); do (cd $$module && go vet ./... && go mod tidy -diff && golangci-lint run); done
	buf lint

generate: $(PROTO_TOOLS)
	buf generate
	buf generate --template e2e/buf.gen.yaml examples/proto

check-generated:
	@sums() { git ls-files -co --exclude-standard '*.pb*.go' | xargs cksum; }; before=$$(sums); $(MAKE) -s generate; \
	test "$$before" = "$$(sums)" || { echo "The generated code was out of date. Commit what make generate wrote."; exit 1; }

# "make test" runs the first few hundred of these scenarios.
model:
	go test ./internal/model -run Generated -count 1 -timeout 30m -seeds $(SEEDS)

fuzz:
	go test ./internal/notation -run '^$$' -fuzz FuzzRate -fuzztime 30s -fuzzminimizetime 1s
	go test ./policy -run '^$$' -fuzz FuzzPolicy -fuzztime 30s -fuzzminimizetime 1s
	go test ./keyfunc -run '^$$' -fuzz FuzzLabels -fuzztime 30s -fuzzminimizetime 1s

bench: redis .tools/bin/benchstat
	bench/run $(ROUNDS)

soak: redis
	SOAK=1 go test -C bench -run Soak -v -timeout 20m
