site_name: AgentENV
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn

nav:
  - index.md
  - Guides:
      - guides/vector-env.md
      - guides/writing-an-env.md
      - guides/recovery.md
      - guides/tasks.md
      - guides/task-sets.md
      - guides/sandboxes.md
      - guides/compose.md
      - guides/grading.md
      - guides/images.md
      - guides/network.md
      - guides/gpus.md
      - guides/trainers.md
      - guides/llm-trainers.md
      - guides/e2b.md
      - guides/harnesses.md
      - guides/multi-agent.md
      - guides/cluster.md
      - guides/evaluation.md
      - guides/operating.md
      - guides/report.md
      - guides/doctor.md
  - Reference:
      - reference/api.md
      - reference/scenarios.md
      - reference/backends.md
      - reference/limits.md
  - Project:
      - architecture.md
      - benchmarks.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [engine, guest_agent]
          options:
            docstring_style: google
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_source: false
