apiVersion: v2
name: coldfold
description: Coldfold's scheduled jobs, with Spark executors on spot nodes, metrics and alerts
type: application
version: 0.1.0
appVersion: "0.1.0"
# Pod failure policies are on by default from 1.26, and CronJob time zones are stable from 1.27.
kubeVersion: ">=1.27.0-0"
keywords: [backup, deduplication, spark]
