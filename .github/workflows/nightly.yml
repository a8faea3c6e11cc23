# The checks that take too long for every change.
name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  all-cases:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make test-all-cases
      - run: make compile-all-gpus

  released:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make test-released

  # Runs the comparison with PyTorch and llama.cpp, and fails if a ratio has grown since the last run that passed.
  bench:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: build/bench
          key: bench-${{ github.run_id }}
          restore-keys: bench-
      - run: make bench BENCH_ARGS="$(test -f build/bench/results.json && echo --compare build/bench/results.json)"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: build/bench
