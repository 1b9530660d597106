"""Rebuilds derived metadata, invalidates unreadable slots, and restores those that are intact again."""
