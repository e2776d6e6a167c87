# The tools come from the environment with the `dev` extra, where mypy can see JAX.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(jaxloss|bench)/.*\.py$
        pass_filenames: false
