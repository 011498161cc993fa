name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make lint

  emulated:
    name: ${{ matrix.platform }} (hosted)
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        platform: [cpu, cuda, rocm, npu, iluvatar, xpu, musa]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make test-platform PLATFORM=${{ matrix.platform }}

  wheels:
    name: vendors' wheels
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make test-wheels

  # Switched on by the repository variable HARDWARE_PLATFORMS, a JSON list such as ["cuda", "npu"].
  # Never for pull requests, whose code would run on our machines.
  hardware:
    name: ${{ matrix.platform }} (hardware)
    if: vars.HARDWARE_PLATFORMS != '' && github.event_name != 'pull_request'
    runs-on: [self-hosted, "${{ matrix.platform }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        platform: ${{ fromJSON(vars.HARDWARE_PLATFORMS || '["cpu"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: make test-hardware PLATFORM="$PLATFORM"
        env:
          PLATFORM: ${{ matrix.platform }}
