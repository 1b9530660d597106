"""Error types, unit parsing and TOML loading, which every other package may import."""
