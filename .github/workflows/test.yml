name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - run: .ci/run
      - run: scripts/run doctor
      - run: scripts/run verify --model demo

  macos:
    strategy:
      fail-fast: false
      matrix:
        include:
          - runner: macos-15
          - runner: macos-26
            kernels: --tensor-unit
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install
        run: scripts/test --collect-only --quiet
      - name: Compile every kernel with Apple's compiler
        run: |
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          .venv/bin/python -m scripts.compile_metal ${{ matrix.kernels }}
      - if: ${{ !cancelled() }}
        run: scripts/run doctor
      - if: ${{ !cancelled() }}
        run: scripts/run verify --model demo
      - if: ${{ !cancelled() }}
        run: scripts/test --slow
