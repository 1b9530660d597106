#!/bin/bash
# An executor's preStop hook. On SIGPWR it finishes its tasks, hands over its shuffle files and exits.
# Kubernetes ends this wait with the pod's grace period.
set -u

executor=$(cat "${TMPDIR:-/tmp}/executor.pid") || exit 0
# At the end of a job it is leaving already, and would only log an error.
sleep 1
kill -s PWR "$executor" 2>/dev/null || exit 0
while kill -0 "$executor" 2>/dev/null; do
  sleep 0.2
done
