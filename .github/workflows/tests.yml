name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        torch: ["torch==2.11.0", "torch==2.13.0", "torch"]
    env:
      FLEXDKV_TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  gpu:
    # Needs a runner with an NVIDIA GPU, named by the repository variable GPU_RUNNER. Forks' code never runs on it.
    if: vars.GPU_RUNNER != '' && github.event_name == 'push'
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    env:
      FLEXDKV_TEST_DEVICE: cuda
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
