"""The part of a check that needs the key."""
