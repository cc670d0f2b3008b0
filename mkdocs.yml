site_name: tgplug
site_description: Plug-ins that keep a PyG temporal graph model accurate after deployment.
strict: true
exclude_docs: |
  hooks/
  *.mplstyle
validation: {anchors: warn, omitted_files: warn}
watch: [gallery, examples]
hooks:
  - docs/hooks/gallery.py
  - docs/hooks/run_code.py
  - docs/hooks/mathml.py
  - docs/hooks/layout.py
  - docs/hooks/search.py
extra_css: [assets/site.css]
extra_javascript: [assets/search.js]
theme:
  name: material
  font: false
  features:
    - navigation.tabs
    - navigation.sections
    - navigation.indexes
    - navigation.footer
    - content.code.copy
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      toggle: {icon: material/weather-night, name: Dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      toggle: {icon: material/weather-sunny, name: Light mode}
plugins:
  - search: {separator: '[\s\-.,=()\[\]]+'}
  - markdown-exec: {languages: [python, bash]}
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks/docstrings.py]
            heading_level: 3
            show_root_heading: false
            show_root_toc_entry: false
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
markdown_extensions:
  - admonition
  - attr_list
  - md_in_html
  - tables
  - toc: {permalink: true}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Examples:
      - gallery/index.md
      - Wrap your model:
          - Fraud labels that come late: gallery/fraud.md
          - Keep a TGN current: gallery/tgn.md
          - Wrap a TGAT: gallery/tgat.md
          - A model with its own sampler: gallery/sampler.md
          - Your own loss and strategy: gallery/own_loss.md
      - Keep your own loop:
          - Skip work: gallery/faster_loop.md
          - Forget less: gallery/plain_loop.md
      - Deploy:
          - Recommend from tables: gallery/attributes.md
          - Views, wishes and purchases: gallery/typed.md
          - A shop's week: gallery/shop.md
          - Monitor and roll back: gallery/operate.md
          - Learn a new class: gallery/new_classes.md
      - Report results:
          - A paper's table: gallery/link_table.md
          - TGB's evaluator: gallery/tgb_evaluator.md
  - How-to:
      - Wrap your model:
          - Start from your loop: wrap-step.md
          - A TGN: wrap-tgn.md
          - A TGAT: wrap-tgat.md
          - DyGLib, TGM and other samplers: wrap-encoder.md
          - Any other model: own-model.md
      - Predict links:
          - Online updates: online.md
          - The recency prior: recency-prior.md
          - Skip events (EdgeReducer): edge-reducer.md
          - Embed once (NodeDedup): node-dedup.md
          - Extending tgplug: extending.md
      - Classify nodes:
          - New classes: new-classes.md
          - A classifier from tables: classify.md
          - TICR in your loop: ticr.md
          - LTDO in your loop: ltdo.md
      - Bring data:
          - Your own data: own-data.md
          - The TGB bridge: tgb-bridge.md
      - Measure:
          - Link protocols: protocols.md
          - The standard link table: link-protocol.md
      - Deploy:
          - Running in production: production.md
          - Deploying from the shell: commands.md
          - Versions and recovery: recovery.md
          - Saving a wrapper: checkpoints.md
          - GPU and several processes: devices.md
  - Explanation:
      - Concepts: concepts.md
      - Results for links: results.md
      - TGOnline's baselines: baselines.md
      - Results for new classes: results-classes.md
      - Speed and memory: performance.md
      - Departures from TGOnline: departures-tgonline.md
      - Departures from N-ForGOT: departures-nforgot.md
  - Reference:
      - Python API: api.md
      - Commands: cli.md
      - Built-in models: models.md
      - Data sets: datasets.md
      - Contributing: contributing.md
