"""BatchDedup and BatchGC beside plain Spark SQL."""
