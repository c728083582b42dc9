site_name: fpar
site_description: JAX-style functional parallelism for PyTorch
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
exclude_docs: fence_examples.py
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - Tour: index.md
  - How to:
      - Train: training.md
      - Train a model that does not fit: sharding.md
      - Save and resume: checkpoints.md
      - Compile a step: compile.md
      - Split and join pytrees: trees.md
      - Use Modules: modules.md
      - Module state: state.md
      - Use torch.func: torch-func.md
      - Use collectives: collectives.md
      - Recipes: recipes.md
      - Use a mesh: meshes.md
      - Mesh recipes: mesh-recipes.md
      - Use accelerators and streams: streams.md
      - Run on many processes: distributed.md
      - Trace a step: tracing.md
  - Coming from:
      - nn.DataParallel: from-data-parallel.md
      - JAX: from-jax.md
  - Reference:
      - API: reference.md
      - Performance: performance.md
      - Sharp edges: sharp-edges.md
      - Architecture: architecture.md
