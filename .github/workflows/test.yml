name: Test and build the wheel

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/attnscope-build/cargo
            ~/.cache/attnscope-build/ccache
            ~/.cache/huggingface/hub
          key: build-${{ hashFiles('tools/build-packages.txt', 'bridge/Cargo.lock') }}-${{ github.sha }}
          restore-keys: build-${{ hashFiles('tools/build-packages.txt', 'bridge/Cargo.lock') }}-
      - run: .ci/run
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
