site_name: fscil-jax
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
use_directory_urls: false  # So that the built pages also open from disk.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [tables.css]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_signature_annotations: false
            docstring_section_style: list
nav:
  - Getting started: [index.md, own-images.md, product.md, troubleshooting.md]
  - Research: [data.md, protocols.md, paper.md, analysis.md, tutorial.md]
  - Methods: [methods.md, comp-fscil.md, comp-plus.md, fsc.md]
  - Measurements: [reproduction.md, results.md, findings.md, performance.md]
  - Running: [tpu.md, run-folder.md]
  - Extending: [extending.md, interface.md]
  - Reference: [api.md, config.md, fields.md, reference.md]
