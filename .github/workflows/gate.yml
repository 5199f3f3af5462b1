name: Gate

on:
  pull_request:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      # This is the merge commit, whose first parent is the base branch.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - id: gate
        uses: ./
        with:
          bench: ^step.Step.*many-small
      - if: ${{ !cancelled() && steps.gate.outputs.results }}
        uses: actions/upload-artifact@v4
        with:
          name: gate
          path: ${{ steps.gate.outputs.results }}
