"""Spark on Kubernetes, and the client that starts and monitors the Helm chart's jobs."""
