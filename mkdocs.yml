site_name: surefeed
site_description: PyTorch's DataLoader, without the ways that it fails, and faster.
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
nav:
  - Quick start: index.md
  - Guide:
      - differences.md
      - fast-path.md
      - streams.md
      - frameworks.md
      - errors.md
      - recovery.md
      - resume.md
      - ranks.md
      - tuning.md
      - doctor.md
      - arrays.md
      - cluster.md
  - Reference:
      - api.md
      - workers.md
      - shipping.md
      - how-it-works.md
      - glossary.md
      - benchmarks.md
      - testing.md
