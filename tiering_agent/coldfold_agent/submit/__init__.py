"""Scans and reads the sources, and writes a snapshot's unprocessed recipe, listing and manifest."""
