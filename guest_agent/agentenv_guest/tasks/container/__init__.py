"""The container in which a task's processes run."""
