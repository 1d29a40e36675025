name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.15  # Debian, in which .ci/run installs the browsers with apt-get
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - run: .ci/run
      - uses: actions/upload-artifact@v6
        with:
          name: site-and-coverage
          path: |
            build/docs
            build/coverage
