"""The repository's storage: store access, key layout, object formats and the commit log."""
