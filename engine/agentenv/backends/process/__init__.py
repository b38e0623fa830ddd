"""The process backend: one process per guest, confined as far as possible without privileges."""
