"""End-to-end benchmarks of the agent, against restic and borg."""
