"""The object store interface, its backends (directory, cloud, memory) and its wrappers."""
