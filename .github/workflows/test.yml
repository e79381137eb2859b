# One job for each tier of tests; CONTRIBUTING.md describes them.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  EXTRA: dev-no-torch # What make installs.

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/venv
      - run: make check

  loopback:
    name: ${{ matrix.tier }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        tier: [process, aio, hdf5, copying, backing, mount, faults, torch, compat]
    env:
      EXTRA: ${{ (matrix.tier == 'torch' || matrix.tier == 'compat') && 'dev' || 'dev-no-torch' }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/venv
      - if: matrix.tier == 'copying' || matrix.tier == 'backing'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # Without root, the tests that mount a small disk or change a file's owner are skipped.
      - run: sudo --preserve-env=CI env "PATH=$PATH" make test-${{ matrix.tier }}

  rdma:
    runs-on: ubuntu-24.04
    # The guest is built from Debian's kernel and pyverbs. QEMU emulates it, so it needs no KVM.
    container: debian:12
    timeout-minutes: 45
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make python3-venv
      - uses: actions/checkout@v6
      - run: make test-rdma

  kube-control:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/venv
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Allow the user namespaces in which the lab runs
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .venv/bin/pytest tests/kube/control

  # The lab's own nodes need cgroup v1, which hosted runners lack, so this job uses kind. The tests
  # that only the lab can run are skipped: drains, devices, power cuts and the upgrade.
  kube-nodes:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      CRAIL_TEST_IMAGE: crail-operator:test
      CRAIL_TEST_KUBECONFIG: ${{ github.workspace }}/kind.kubeconfig
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/venv
      - run: docker build --tag "$CRAIL_TEST_IMAGE" .
      - name: Start three workers that have the image
        run: |
          kind create cluster --config .github/kind.yaml --kubeconfig "$CRAIL_TEST_KUBECONFIG"
          kind load docker-image "$CRAIL_TEST_IMAGE"
          kubectl --kubeconfig "$CRAIL_TEST_KUBECONFIG" wait nodes --all --for condition=Ready --timeout 3m
      - run: .venv/bin/pytest tests/kube/nodes
