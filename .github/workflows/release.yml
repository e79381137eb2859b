# Builds the image, the chart and the wheel for a tag such as v0.2.0. Nothing is published: they are
# kept as artifacts of the run. `docker load` reads the image's archive.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - name: Build the wheel and the chart
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" wheel --no-deps --wheel-dir dist .
          helm lint charts/crail-operator
          helm package charts/crail-operator --destination dist
      - name: Check that they have the tag's version
        run: |
          version=${GITHUB_REF_NAME#v}
          ls "dist/crail_operator-$version-py3-none-any.whl" "dist/crail-operator-$version.tgz"
          helm show chart "dist/crail-operator-$version.tgz" | grep -Fx "appVersion: $version"
      - name: Build the image
        shell: bash # Naming the shell turns on pipefail.
        run: |
          version=${GITHUB_REF_NAME#v}
          docker build --tag "crail-operator:$version" .
          docker run --rm "crail-operator:$version" crail --version
          docker save "crail-operator:$version" | gzip >"dist/crail-operator-image-$version.tar.gz"
      - uses: actions/upload-artifact@v6
        with:
          name: crail-operator-${{ github.ref_name }}
          path: dist/
          if-no-files-found: error
          compression-level: 0
