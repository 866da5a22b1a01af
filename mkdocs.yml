site_name: lightning-memguard
site_description: PyTorch Lightning callbacks that carry a run through out-of-memory errors
site_dir: build/site
use_directory_urls: false # So that the pages also open from disk.
exclude_docs: "*.py*"
hooks: [docs/hooks.py]

theme:
  name: readthedocs

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
