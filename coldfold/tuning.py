"""Process-wide allocator and thread settings, which only the entry point may apply."""

import atexit
import ctypes
import gc
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)


def tune_process() -> None:
    """Configure the allocators and the cycle collector. Call it before NumPy and Arrow are imported."""
    # Coldfold does no linear algebra, and OpenBLAS would start a spinning thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow's default pool retains the memory that `dedup` frees, so `upload` could not reuse it.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # By default glibc returns freed buffers to the kernel, and the page faults cost 10% of the run time.
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
    # At its default threshold, the cycle collector uses 10% of a short command's run time.
    gc.set_threshold(50_000)
    # Skip the final collection, which would traverse every module at exit.
    atexit.register(gc.freeze)


def release_free_memory() -> None:
    """Return free heap pages to the kernel. `submit`, `dedup` and `upload` use different malloc arenas."""
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
