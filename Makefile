# Keep this file within GNU make 3.81, which macOS ships.
IMAGE := $(shell bash -c '. tests/lab/common.sh && driver_image')
VERSION := $(lastword $(subst :, ,$(IMAGE)))
BUILD := CGO_ENABLED=0 go build -ldflags '-s -w -X main.version=$(VERSION)' -o bin/
DIST := dist

.PHONY: help build driver plugin image buildah manifests dist kind demo demo-disaster demo-failover test e2e upgrade-test kind-test conformance oldkernel arm64 soak bench lint clean
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

build: driver plugin ## Build the driver and the kubectl plugin into bin/

driver: ## Build only the driver, for Linux
	GOOS=linux $(BUILD) ./cmd/localpath-csi

plugin: ## Build only the plugin, for this system
	$(BUILD) ./cmd/kubectl-localpath
	ln -sf kubectl-localpath bin/kubectl_complete-localpath

image: driver ## Write the driver's image to bin/image.tar, with no Docker (IMAGE=name)
	@deploy/image/archive bin/localpath-csi '$(IMAGE)' bin/image.tar

buildah: ## Build the Dockerfile into bin/buildah.tar, with no Docker and no registry (IMAGE=name)
	@deploy/image/buildah '$(IMAGE)' bin/buildah.tar

manifests: ## Write the CRDs from their Go types, and deploy/install*.yaml from the chart
	@deploy/manifests

dist: ## Write the plugin's archives, the chart, the manifests and checksums to dist/ (PLATFORMS=linux_amd64)
	@deploy/dist '$(DIST)' $(PLATFORMS)

kind: ## Build the image and install it in a kind cluster (KIND_CLUSTER=name)
	@deploy/kind up

demo: ## Show the driver at work on a throwaway cluster
	@deploy/demo

demo-disaster: ## Back up PostgreSQL under load, destroy the cluster, and restore it on a new one
	@deploy/demo-disaster

demo-failover: ## Kill PostgreSQL's node under load, and serve it from another
	@deploy/demo-failover

test: ## Run lint, unit tests, csi-sanity and the cluster tests
	@tests/run

e2e: ## Run the cluster tests (RUN=regexp, E2E_IMAGE=archive, E2E_KUBECONFIG=file)
	@tests/run e2e

upgrade-test: ## Upgrade a cluster from the last release at each phase of a move and of an adoption
	@release=$$(tests/lab/release) && E2E_RELEASE=$$release RUN=TestUpgradeFromTheLastRelease tests/run e2e

kind-test: ## Follow the README on real kind, in an emulated guest (CHAPTERS=names)
	@tests/kind/run $(CHAPTERS)

conformance: ## Run Kubernetes' External Storage suite against each backend
	@tests/conformance/run

oldkernel: ## Run the unit tests under Linux 5.10, emulated (PACKAGES=./pkg/host/linux, RUN=regexp)
	@tests/emulated oldkernel $(PACKAGES)

arm64: ## Run the unit tests on arm64, emulated (PACKAGES=./pkg/host/linux, RUN=regexp)
	@tests/emulated arm64 $(PACKAGES)

soak: ## Inject faults at length, and print those survived (SOAK=regexp, SEED=number)
	@tests/soak/run

bench: ## Measure speed and memory against their targets (BENCH=regexp, QUICK=1)
	@tests/bench/run

lint: ## Run shellcheck, actionlint, promtool, helm lint, go vet and golangci-lint
	@tests/lint

clean: ## Remove bin/ and dist/
	rm -rf bin dist
