{{- if include "coldfold.usesSpark" . }}
{{- $executors := .Values.executors }}
{{- $settings := dict
  "spark.kubernetes.namespace" .Release.Namespace
  "spark.kubernetes.container.image" (include "coldfold.image" .)
  "spark.kubernetes.container.image.pullPolicy" .Values.image.pullPolicy
  "spark.kubernetes.executor.terminationGracePeriodSeconds" (printf "%ds" (int $executors.terminationGracePeriodSeconds))
  "spark.driver.memory" (printf "%dm" (int .Values.driver.heapMiB))
  "spark.executor.memory" (printf "%dm" (int $executors.heapMiB))
  "spark.executor.memoryOverhead" (printf "%dm" (int $executors.pythonMiB))
}}
{{- /* A node keeps some CPU for itself, so whole cores would leave room for one executor fewer. */}}
{{- $_ := set $settings "spark.kubernetes.executor.request.cores" (printf "%dm" (mul $executors.cores 850)) }}
{{- range $name, $value := .Values.spark.settings }}
{{- $_ := set $settings $name (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "coldfold.metadata" (list . "spark") | nindent 2 }}
data:
  executors.json: |
    {{- dict "min" $executors.min "max" $executors.max "cores" $executors.cores "wait_minutes" $executors.waitMinutes "settings" $settings | toPrettyJson | nindent 4 }}
  executor-pod.yaml: |
    apiVersion: v1
    kind: Pod
    metadata:
      {{- include "coldfold.podMetadata" (dict "root" . "component" "executor") | nindent 6 }}
    spec:
      {{- include "coldfold.pod" (dict "root" . "account" "worker") | nindent 6 }}
      {{- include "coldfold.spotNodes" . | nindent 6 }}
      containers:
        - name: executor
          {{- /* Spark keeps its shuffle files in any volume whose name starts like this. */}}
          {{- $shuffle := dict "name" "spark-local-dir-1" "mountPath" "/var/shuffle" }}
          {{- include "coldfold.container" (dict "root" . "spark" true "mounts" (list $shuffle)) | nindent 10 }}
      volumes:
        {{- include "coldfold.volumes" (dict "root" . "scratchSize" "1Gi") | nindent 8 }}
        - name: {{ $shuffle.name }}
          emptyDir: {sizeLimit: {{ $executors.scratchSize }}}
        - name: spark
          secret:
            secretName: {{ include "coldfold.sparkSecret" . | quote }}
            items: [{key: secret, path: secret}]
{{- if not .Values.spark.existingSecret }}
---
# Without it, whoever reaches a driver's port could run code under the jobs' cloud role.
apiVersion: v1
kind: Secret
metadata:
  {{- include "coldfold.metadata" (list . "spark") | nindent 2 }}
data:
  {{- $installed := lookup "v1" "Secret" .Release.Namespace (include "coldfold.sparkSecret" .) }}
  secret: {{ dig "data" "secret" (randAlphaNum 48 | b64enc) $installed }}
{{- end }}
{{- end }}
