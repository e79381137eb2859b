name: Make .venv
description: Installs the project and its development tools, on the Python that the image has.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: pyproject.toml
    - run: make .venv/dev
      shell: bash
