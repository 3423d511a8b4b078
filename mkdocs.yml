site_name: Restrike
site_description: "A trainer for Lightning modules: stop anywhere, resume, and get the same run, bit for bit."
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also works from the disk, with no server
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /examples/*
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, absolute_links: warn, unrecognized_links: warn}

theme:
  name: material
  font: false  # the pages load nothing from another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight: {default_lang: python}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the same anchors as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/docs-source]  # docs/hooks.py puts the package together there
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}  # a constructor may be inherited
            docstring_section_style: list
            extensions: [docs/hooks.py:FenceDoctests]
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            members_order: source

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - Your project:
          - lightning.md
          - checking.md
          - state.md
      - Your runs:
          - checkpoints.md
          - loggers.md
          - command-line.md
          - sweeps.md
      - Hardware:
          - hardware.md
          - cluster.md
          - ray.md
      - Data:
          - data.md
          - images.md
          - targets.md
          - transforms.md
          - sampling.md
          - tar.md
          - workers.md
          - streams.md
      - Other libraries:
          - jax.md
          - dali.md
          - frameworks.md
      - Extending:
          - plugins.md
          - own-loader.md
  - Reference:
      - Resuming:
          - reference/messages.md
          - reference/contract.md
          - reference/self-check.md
          - reference/check-resume.md
          - reference/lightning.md
          - reference/libraries.md
      - Files and commands:
          - reference/checkpoints.md
          - reference/loggers.md
          - reference/formats.md
          - reference/command-line.md
      - Hardware:
          - reference/gpu.md
          - reference/distributed.md
          - reference/fsdp.md
          - reference/ipu.md
          - reference/ray.md
      - Data:
          - reference/pipelines.md
          - reference/images.md
          - reference/targets.md
          - reference/transforms.md
          - reference/sampling.md
          - reference/tar.md
          - reference/workers.md
          - reference/jax.md
          - reference/dali.md
  - API:
      - api/trainer.md
      - api/data.md
      - api/readers.md
      - api/ops.md
      - api/plugins.md
      - api/accelerators.md
      - api/testing.md
      - api/ray.md
      - api/jax.md
      - api/dali.md
      - api/extending.md
  - Project:
      - performance.md
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
