site_name: jaxloss
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Usage: usage.md
  - migrating.md
  - flax.md
  - head.md
  - post_training.md
  - head_recipes.md
  - recipes.md
  - frameworks.md
  - sharding.md
  - numerics.md
  - kernels.md
  - performance.md
  - limits.md
  - reference.md
  - architecture.md

theme: readthedocs

markdown_extensions:
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            heading_level: 3
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
