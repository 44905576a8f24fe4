"""Scripts that run in the other frameworks' Python environments."""
