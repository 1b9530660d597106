"""Loads recorded backups as workloads, from FSL text, CSV or Parquet."""
