# `make docs` first runs `python -m website`, which writes the pages and the navigation into build/.
INHERIT: build/nav.yml
docs_dir: build/docs

site_name: pallas-zoo
site_description: Learn how neural-network kernels work, then use them.

theme:
  name: material
  logo: images/logo.svg
  favicon: images/logo.svg
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: custom
      toggle: { icon: material/weather-night, name: Dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: custom
      toggle: { icon: material/weather-sunny, name: Light mode }

extra_css: [css/theme.css, css/home.css, css/lessons.css, css/operators.css]
extra_javascript: [js/search.js]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - attr_list
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.tabbed: { alternate_style: true }
  - toc: { permalink: true }

plugins:
  - search:
      separator: '&\w+;|[^\w&]+' # Words end at any punctuation, as they do in js/search.js.
      fields: { tags: { boost: 1000 } } # An operator's other names weigh as much as a title.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            heading_level: 2
