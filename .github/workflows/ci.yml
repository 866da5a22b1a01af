name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    name: ${{ matrix.torch }}, Python ${{ matrix.python }}
    strategy:
      # A new release of torch must not hide the other results.
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: torch==2.6.0 } # The oldest that are supported.
          - { python: "3.11", torch: torch==2.13.0 } # The Makefile's.
          - { python: "3.13", torch: torch } # What `pip install` gives a user today.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
        env:
          TORCH: ${{ matrix.torch }}
          # The CPU build of torch is a tenth of the size.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
