site_name: fusedops
site_dir: build/site
use_directory_urls: false # so that the built site also opens from disk
watch: [fusedops]

nav:
  - index.md
  - Getting started:
      - install.md
      - patch.md
      - tutorial.md
  - Speeding up models:
      - serving.md
      - recognition.md
      - layers.md
      - numerics.md
      - distributed.md
      - cuda.md
      - performance.md
  - Writing operators:
      - fuse.md
      - elementwise.md
      - declarations.md
      - formulas.md
      - fast_kernels.md
      - python_kernels.md
      - check_op.md
      - debugging.md
      - loading.md
      - deployment.md
      - porting.md
  - Reference:
      - api_models.md
      - api_layers.md
      - api_functions.md
      - api_plugins.md
      - cli.md
  - Internals:
      - architecture.md
      - runtime.md
      - development.md

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

hooks: [scripts/mkdocs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # read the source, so that building the manual needs no torch
            docstring_options: { warn_unknown_params: false, warn_missing_types: false } # "a, b: ..." is one item
            docstring_section_style: list
            line_length: 100
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
