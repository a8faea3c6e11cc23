name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one becomes python3.
          python-version: |
            3.12
            3.11
          cache: pip
          cache-dependency-path: constraints.txt
      - run: bash .ci/run
        env:
          NEED_TPU_COMPILER: "1"

  # The base install on the machines that learners have.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, python: "3.13" } # Arm
          - { os: windows-latest, python: "3.12" }
          - { os: ubuntu-24.04-arm, python: "3.11" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    # One command a step, because PowerShell carries on after a command that fails.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: python -m pip install --constraint constraints.txt --editable . hypothesis pytest pytest-xdist
      - run: zoo doctor
      - run: python -m pytest --quiet --numprocesses auto --dist worksteal tests/backends tests/core
      - run: python -m pytest --quiet --numprocesses auto --dist worksteal -m "not slow" tests/ops/test_registry.py
