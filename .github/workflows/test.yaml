name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The tests boot Debian's kernel, which Ubuntu's mirror lacks. They need the machine's own devices
      # and cgroups, and folders that are not on an overlay.
      - name: Run .ci/run on Debian
        run: |
          docker run --rm --init --privileged --cgroupns host --volume /dev:/dev --volume /tmp --volume /var/tmp \
            --volume "$PWD:/src" --workdir /src --env GOFLAGS=-buildvcs=false golang:1.26-bookworm .ci/run

  # Tests that add or kill nodes, or that load images, skip here and say why. The other job runs them.
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    env:
      KUBECONFIG: ${{ github.workspace }}/bin/kind-localpath.kubeconfig
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
      - run: make kind
      - name: Install the snapshot CRDs and their controller
        run: |
          repo=https://github.com/kubernetes-csi/external-snapshotter
          kubectl apply -k "$repo/client/config/crd?ref=v8.7.1"
          kubectl apply -k "$repo/deploy/kubernetes/snapshot-controller?ref=v8.7.1"
          kubectl -n kube-system rollout status deployment/snapshot-controller --timeout 5m
      - run: make e2e E2E_KUBECONFIG="$KUBECONFIG"
