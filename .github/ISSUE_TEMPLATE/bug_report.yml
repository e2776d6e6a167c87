name: Bug report
description: A wrong result, an error, or a call that is slower or larger than it should be
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened, and what did you expect?
      description: If something raised, include the whole traceback.
    validations:
      required: true
  - type: textarea
    id: example
    attributes:
      label: Code that shows it
      description: The shapes, types, options and mesh matter most. Random inputs usually do.
      render: python
  - type: textarea
    id: check
    attributes:
      label: The output of `python -m jaxloss.check`
      description: >-
        Run it where the problem occurs, and paste all that it prints, even if it passes. It names
        your versions and devices. If the problem is with the fused head, pass your `--tokens`,
        `--features` and `--classes`. With several hosts, run it on each with `--distributed`.
    validations:
      required: true
