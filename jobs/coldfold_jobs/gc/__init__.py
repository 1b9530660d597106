"""BatchGC: drops dead snapshots, then deletes, rewrites or reclassifies containers where that pays."""
