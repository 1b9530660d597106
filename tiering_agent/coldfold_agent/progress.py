"""Defines the interface through which the agent reports progress and warnings."""

MAX_REPORTED_PATHS = 1000
"""The limit on the paths that a result lists. Warnings cover all of them."""


class Progress:
    """Discards every report; subclasses display them. Any thread may call it."""

    def begin_step(self, step: str, total_bytes: int | None = None) -> None:
        """End the current step and start the one named `step`."""

    def set_total(self, total_bytes: int) -> None:
        """Set the size of the current step, which may be an estimate."""

    def advance(self, size_bytes: int, files: int = 0) -> None:
        """Add `size_bytes` and `files` to what the current step has processed."""

    def warn(self, line: str) -> None:
        """Show `line` to the user."""
