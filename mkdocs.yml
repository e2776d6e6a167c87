site_name: jaxloss
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

use_directory_urls: false  # So that the built site opens from a disk too.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, jaxloss, notebooks]
extra_css: [style.css]

nav:
  - Home: index.md
  - Guide:
      - usage.md
      - migrating.md
      - head.md
      - flax.md
      - frameworks.md
      - sharding.md
      - numerics.md
      - kernels.md
      - troubleshooting.md
  - Recipes:
      - post_training.md
      - head_recipes.md
      - recipes.md
  - Notebooks: []  # The hooks list notebooks/*.ipynb here.
  - performance.md
  - Reference:
      - reference/logits.md
      - reference/probabilities.md
      - reference/head.md
      - reference/ragged.md
      - reference/flax.md
      - reference/compat.md
  - Project:
      - architecture.md
      - contributing.md
      - changelog.md
      - Licence: license.md

theme:
  name: material
  font: false  # The reader's own fonts, so that no page asks another host for anything.
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.integrate]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            heading_level: 2
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
