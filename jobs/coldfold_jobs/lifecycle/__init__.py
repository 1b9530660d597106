"""The steps that take a snapshot from submitted to finished. Jobs run them under their lease."""
