# scripts/manual builds the site. It gathers the pages first, since they link to the examples beside docs/.
site_name: rankstream
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
plugins: [search]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, { toc: { permalink: true, toc_depth: 3 } }]
nav:
  - Start: [README.md, docs/tutorial.md, docs/concepts.md, docs/migrating.md]
  - Build a ranker:
      [docs/importing.md, docs/features.md, docs/search.md, docs/candidates.md, docs/live-data.md, docs/postgresql.md, docs/training.md, docs/models.md, docs/policies.md]
  - Judge it: [docs/backtesting.md, docs/comparing.md, docs/notebooks.md, docs/debugging.md, docs/ui.md]
  - Call it: [docs/clients.md, docs/http.md]
  - Run it:
      [docs/packages.md, docs/learning.md, docs/experiments.md, docs/drift.md, docs/operations.md, docs/platform.md, docs/kubernetes.md]
  - Reference:
      [docs/reference.md, docs/api.md, docs/messages.md, docs/file-formats.md, docs/failures.md, docs/performance.md]
  - Examples:
      [examples/search/README.md, examples/ranklens/README.md, examples/recommend/README.md, examples/iris/README.md, examples/articles/README.md]
  - The project: [docs/architecture.md, CONTRIBUTING.md, CHANGELOG.md]
