"""A snapshot's names and metadata, in encrypted pages."""
