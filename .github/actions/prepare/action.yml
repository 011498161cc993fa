name: Prepare
description: Python, and room on the disk for torch and its GPU libraries.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
        cache: pip
    - run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      shell: bash
