"""Progress on standard error: a live bar on a terminal, otherwise a periodic line."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich import console, progress

from coldfold.cli.output import format_size, warn
from coldfold_agent.progress import Progress


class _LineProgress(Progress):
    interval_seconds = 30.0

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.begin_step("")

    def begin_step(self, step: str, total_bytes: int | None = None) -> None:
        with self._lock:
            self.step, self.total_bytes = step, total_bytes
            self.done_bytes = self.files = 0
            self._started_at = self._rendered_at = time.monotonic()

    def set_total(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes

    def advance(self, size_bytes: int, files: int = 0) -> None:
        with self._lock:
            self.done_bytes += size_bytes
            self.files += files
            if (now := time.monotonic()) - self._rendered_at >= self.interval_seconds:
                self._rendered_at = now
                self.render()

    def warn(self, line: str) -> None:
        with self._lock:
            warn(line)

    def render(self) -> None:
        warn(f"{self.step}: {self.format_statistics()}")

    def format_statistics(self) -> str:
        rate = self.done_bytes / max(time.monotonic() - self._started_at, 1e-3)
        statistics = [f"{self.files:,} files"] if self.files else []
        statistics += [format_size(self.done_bytes), f"{format_size(rate)}/s"]
        if rate and self.total_bytes and self.total_bytes > self.done_bytes:
            minutes, seconds = divmod(round((self.total_bytes - self.done_bytes) / rate), 60)
            statistics.append(f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d} left")
        return ", ".join(statistics)


class _BarProgress(_LineProgress):
    interval_seconds = 0.1

    def __init__(self) -> None:
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[statistics]}", markup=False),
            console=console.Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
            transient=True,
            redirect_stdout=False,
        )
        super().__init__()

    def begin_step(self, step: str, total_bytes: int | None = None) -> None:
        with self._lock:
            super().begin_step(step, total_bytes)
            for task in self.bar.task_ids:
                self.bar.remove_task(task)
            if step:
                self.bar.add_task(step, total=total_bytes, statistics="")
                self.bar.start()

    def render(self) -> None:
        total_bytes = self.total_bytes and max(self.total_bytes, self.done_bytes)
        for task in self.bar.task_ids:
            self.bar.update(
                task, completed=self.done_bytes, total=total_bytes, statistics=self.format_statistics()
            )


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a progress display, drawn from the first `begin_step`. Print results once it is closed."""
    if not sys.stderr.isatty():
        yield _LineProgress()
        return
    progress = _BarProgress()
    try:
        yield progress
    finally:
        progress.bar.stop()
