"""BatchDedup, finalize, BatchGC and the structural check. Nothing here holds a key."""
