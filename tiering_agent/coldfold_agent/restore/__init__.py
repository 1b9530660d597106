"""Restores snapshots. `restore.py` and `stream.py` are the entry points."""
