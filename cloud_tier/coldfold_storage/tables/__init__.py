"""The three Delta tables: the fingerprint index, containers and snapshots."""
