"""Parsing, progress and printing. Heavy libraries are imported only by the command that runs."""
