"""Price lists, and the rules for storage classes, packing and rewrites, as pure functions."""
