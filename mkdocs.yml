site_name: tfdist-values
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false
            docstring_options: {warn_missing_types: false, returns_named_value: false, returns_multiple_items: false}
nav:
  - index.md
  - Guides:
      - first-job.md
      - custom-loops.md
      - several-machines.md
      - preemption.md
      - large-models.md
      - tools.md
      - migrating.md
  - Reference:
      - api.md
      - settings.md
      - keras.md
      - keras2.md
      - input.md
      - saving.md
      - clusters.md
      - gpus-and-tpus.md
      - failures.md
      - mpi-helpers.md
      - performance.md
  - Internals:
      - architecture.md
      - hooks.md
