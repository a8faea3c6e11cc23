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
