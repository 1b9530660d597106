{{- if include "coldfold.usesOperator" . }}
{{- $name := include "coldfold.name" . }}
{{- $ours := printf `namespace="%s", service="%s-metrics"` .Release.Namespace $name }}
{{- $alerts := .Values.metrics.alerts }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "coldfold.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.metrics.operatorLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        - alert: ColdfoldSystemOverdue
          expr: max by (namespace, service, system, series) (coldfold_overdue{ {{- $ours -}} }) == 1
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: {{ "{{ $labels.system }} has no recent complete snapshot in series {{ $labels.series }}." | quote }}
            description: "`coldfold status` shows what it waits for."
        # The reason "pending", a first snapshot in progress, has no alert: it ends as "overdue" if it lasts.
        - alert: ColdfoldSeriesHasNoSnapshot
          expr: >-
            max by (namespace, service, system, series, reason)
            (coldfold_series_problem{ {{- $ours }}, reason=~"never_succeeded|no_snapshots"}) == 1
          for: 30m
          labels: {severity: critical}
          annotations:
            summary: {{ "{{ $labels.system }}/{{ $labels.series }} has no snapshot: {{ $labels.reason }}." | quote }}
            description: "`coldfold status` shows its agent's last error. `coldfold retire` ends a series."
        - alert: ColdfoldNewestSnapshotUnusable
          expr: >-
            max by (namespace, service, system, series, reason)
            (coldfold_series_problem{ {{- $ours }}, reason=~"damaged|partial|failed|incomplete"}) == 1
          for: 3h
          labels: {severity: critical}
          annotations:
            summary: {{ "The newest snapshot of {{ $labels.system }}/{{ $labels.series }} is {{ $labels.reason }}." | quote }}
            description: "No retry has replaced it. `coldfold status` gives the cause."
        - alert: ColdfoldSnapshotHasOmissions
          expr: >-
            max by (namespace, service, system, series, reason)
            (coldfold_series_problem{ {{- $ours }}, reason=~"omissions"}) == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{ "The newest snapshot of {{ $labels.system }}/{{ $labels.series }} omits paths." | quote }}
            description: "`coldfold ls --omitted` names them. Make them readable, or exclude them."
        - alert: ColdfoldSnapshotInFuture
          expr: >-
            max by (namespace, service, system, series, reason)
            (coldfold_series_problem{ {{- $ours }}, reason=~"future"}) == 1
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: {{ "The newest snapshot of {{ $labels.system }}/{{ $labels.series }} is dated in the future, so its age is unknown." | quote }}
            description: "Set that host's clock, and back it up again."
        - alert: ColdfoldAgentObjectUnreadable
          expr: >-
            max by (namespace, service, system, reason) (coldfold_system_problems{ {{- $ours -}} }) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: {{ "{{ $labels.system }} cannot be monitored in full: {{ $labels.reason }}." | quote }}
            description: "`coldfold status` names the object and the cause."
        - alert: ColdfoldSystemNameShared
          expr: >-
            max by (namespace, service, system) (coldfold_active_agents{ {{- $ours -}} }) > 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{ "{{ $value }} machines back up as {{ $labels.system }}." | quote }}
            description: "Give each its own system name, or run `coldfold retire --agent` for a replaced one."
        - alert: ColdfoldOverdueRuleUnmatched
          expr: >-
            max by (namespace, service) (coldfold_repository_problems{ {{- $ours }}, reason="unmatched_rule"}) > 0
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: {{ "metrics.overdueAfter has {{ $value }} rules that name no known system or series." | quote }}
            description: "Correct the name, or see whether that system has ever run."
        - alert: ColdfoldRepositoryEmpty
          expr: >-
            max by (namespace, service) (coldfold_repository_problems{ {{- $ours }}, reason="empty_repository"}) > 0
          for: 1d
          labels: {severity: critical}
          annotations:
            summary: {{ "The repository has no snapshot, and no agent has published a set." | quote }}
            description: "See whether `coldfold tick` runs anywhere, and with this repository."
        - alert: ColdfoldUploadStuck
          expr: >-
            max by (namespace, service, system) (coldfold_oldest_pending_upload_age_seconds{ {{- $ours -}} })
            > {{ $alerts.stuckUploadHours }} * 3600
            unless max by (namespace, service, system) (delta(coldfold_pending_upload_containers{ {{- $ours -}} }[2h])) < 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{ "{{ $labels.system }} has owed containers for {{ $value | humanizeDuration }}, and is not catching up." | quote }}
            description: "See whether `coldfold tick` runs on that system, and whether finalize runs here."
        # From kube-state-metrics, which also sees a pod that was killed or never started.
        {{- $owner := printf `max by (namespace, job_name, owner_name) (kube_job_owner{namespace="%s", owner_name=~"%s-(dedup|finalize|gc|check)"})` .Release.Namespace $name }}
        - alert: ColdfoldJobFailed
          expr: >-
            max by (namespace, owner_name) (
              (kube_job_status_start_time and on (namespace, job_name) kube_job_failed{condition="true"} == 1)
              * on (namespace, job_name) group_left (owner_name) {{ $owner }}
            )
            >= max by (namespace, owner_name) (
              (kube_job_status_start_time and on (namespace, job_name)
                (kube_job_failed{condition="true"} == 1 or kube_job_complete{condition="true"} == 1))
              * on (namespace, job_name) group_left (owner_name) {{ $owner }}
            )
          labels: {severity: critical}
          annotations:
            summary: {{ "The last run of {{ $labels.owner_name }} failed." | quote }}
            description: "`coldfold cluster status` names the Job and its exit code; `kubectl logs` has the cause."
        - alert: ColdfoldJobSetSomethingAside
          expr: max by (namespace, service, command) (coldfold_last_run_problems{ {{- $ours -}} }) > 0
          labels: {severity: warning}
          annotations:
            summary: {{ "The last {{ $labels.command }} finished with {{ $value }} problems." | quote }}
            description: "Its log and its report in the bucket name them."
        {{- if .Values.jobs.gc.enabled }}
        - alert: ColdfoldGcOverdue
          expr: >-
            time() - max by (namespace, service) (coldfold_last_run_timestamp_seconds{ {{- $ours }}, command="gc"})
            > {{ $alerts.gcOverdueDays }} * 86400
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{ "No gc has finished for {{ $value | humanizeDuration }}, so expired snapshots are still billed." | quote }}
            description: "See `coldfold cluster status`."
        {{- end }}
        - alert: ColdfoldMetricsStale
          expr: absent(time() - coldfold_status_timestamp_seconds{ {{- $ours -}} } < {{ mul .Values.metrics.refreshMinutes 180 }})
          for: 15m
          labels: {severity: critical, namespace: {{ quote .Release.Namespace }}}
          annotations:
            summary: "{{ $name }}-metrics is down or cannot read the repository, so other alerts are silent."
            description: "See `kubectl logs deployment/{{ $name }}-metrics`."
{{- end }}
