# This workflow has been checked with actionlint, and has never run.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/setup test pytest -q -n 2

  others:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install . pytest pytest-timeout pytest-xdist
      # The shared fixtures read /proc, so only the tests that need none of them run here.
      - run: python -m pytest -q --noconftest tests/epoch/test_faults.py tests/test_any_system.py
