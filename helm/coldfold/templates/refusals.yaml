{{- /* What values.schema.json cannot express. This file renders nothing. */ -}}

{{- $_ := required "set repository, such as s3://BUCKET/PREFIX" .Values.repository }}
{{- $_ := required "set image.repository to where you pushed the image" .Values.image.repository }}

{{- with .Values.executors }}
{{- if gt (int .min) (int .max) }}
{{- fail (printf "executors.min (%v) is above executors.max (%v)" .min .max) }}
{{- end }}
{{- end }}

{{- range $name, $job := .Values.jobs }}
{{- if ge (int .waitBusyMinutes) (int .deadlineMinutes) }}
{{- fail (printf "jobs.%s.waitBusyMinutes (%v) must be below deadlineMinutes (%v), or waiting would fail the job" $name .waitBusyMinutes .deadlineMinutes) }}
{{- end }}
{{- range .extraArgs }}
{{- if regexMatch "^--(password-file|read-data)" . }}
{{- fail (printf "jobs.%s.extraArgs: %s needs the passphrase, which must stay out of the cluster" $name .) }}
{{- end }}
{{- end }}
{{- end }}

{{- $secret := "(?i)(secret(.access.key)?|password|token|(storage|account|access).key|connection.string)$" }}
{{- range .Values.env }}
{{- if hasPrefix "COLDFOLD_PASSWORD" .name }}
{{- fail (printf "env: %s must stay out of the cluster; no job needs the passphrase" .name) }}
{{- end }}
{{- if and .value (regexMatch $secret .name) }}
{{- fail (printf "env: the value of %s would show in every pod spec; use valueFrom.secretKeyRef or envFrom" .name) }}
{{- end }}
{{- end }}
{{- range keys .Values.spark.settings }}
{{- if regexMatch $secret . }}
{{- fail (printf "spark.settings: the value of %s would show in a ConfigMap and in pod specs; use envFrom" .) }}
{{- end }}
{{- end }}
