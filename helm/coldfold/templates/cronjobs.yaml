{{- range $name, $job := .Values.jobs }}
{{- if $job.enabled }}
{{- $spark := eq ($job.engine | default "") "spark" }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "coldfold.metadata" (list $ $name) | nindent 2 }}
spec:
  schedule: {{ quote $job.schedule }}
  timeZone: {{ quote $.Values.timeZone }}
  suspend: {{ $job.suspend }}
  # This only saves pods. The lease in the repository provides mutual exclusion.
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 2
  failedJobsHistoryLimit: 3
  jobTemplate:
    metadata:
      labels:
        {{- include "coldfold.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $name }}
    spec:
      activeDeadlineSeconds: {{ mul $job.deadlineMinutes 60 }}
      backoffLimit: 2
      podFailurePolicy:
        rules:
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          # A retry cannot fix a usage error or corruption.
          - action: FailJob
            onExitCodes: {containerName: coldfold, operator: In, values: [2, 6]}
      template:
        metadata:
          {{- $undisturbed := dict "karpenter.sh/do-not-disrupt" "true" "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" }}
          {{- include "coldfold.podMetadata" (dict "root" $ "component" $name "annotations" $undisturbed) | nindent 10 }}
        spec:
          restartPolicy: Never
          # Time to release the lease, which otherwise blocks other jobs for five minutes.
          terminationGracePeriodSeconds: 60
          {{- include "coldfold.pod" (dict "root" $ "account" ($spark | ternary "driver" "worker")) | nindent 10 }}
          {{- include "coldfold.onDemandNodes" $ | nindent 10 }}
          containers:
            - name: coldfold
              args:
                - coldfold
                - {{ $name }}
                - --json
                - --wait-busy={{ int $job.waitBusyMinutes }}min
                {{- if eq $name "check" }}
                - --report
                {{- /* --checksums in extraArgs selects the data itself, and replaces the rotation. */}}
                {{- if not (has "--checksums" $job.extraArgs) }}
                - --verify-budget={{ $.Values.verify.budgetDollars }}
                - --verify-limit={{ $.Values.verify.limit }}
                {{- end }}
                {{- end }}
                {{- if $spark }}
                - --engine=spark
                - --master=k8s
                {{- end }}
                {{- range $job.extraArgs }}
                - {{ quote . }}
                {{- end }}
              resources: {{ toJson $job.resources }}
              {{- include "coldfold.container" (dict "root" $ "spark" $spark) | nindent 14 }}
                - {name: COLDFOLD_EXIT_FILE, value: /dev/termination-log}
                {{- if $spark }}
                - {name: COLDFOLD_SPARK_DIR, value: /etc/coldfold}
                - {name: COLDFOLD_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: SPARK_LOCAL_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                {{- end }}
          volumes:
            {{- include "coldfold.volumes" (dict "root" $ "scratchSize" $.Values.driver.scratchSize) | nindent 12 }}
            {{- if $spark }}
            - name: spark
              projected:
                sources:
                  - configMap: {name: {{ include "coldfold.name" $ }}-spark}
                  - secret:
                      name: {{ include "coldfold.sparkSecret" $ | quote }}
                      items: [{key: secret, path: secret}]
            {{- end }}
{{- end }}
{{- end }}
