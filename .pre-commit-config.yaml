repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and clang-format
        entry: .ci/lint
        language: script
        pass_filenames: false
