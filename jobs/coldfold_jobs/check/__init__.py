"""Detects damage without a key or a lease, and records it in the repository state in a short job run."""
