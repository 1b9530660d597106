{{/* A CronJob's name is limited to 52 characters, and "-finalize" takes 9. */}}
{{- define "coldfold.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- $name = contains "coldfold" $name | ternary $name (printf "%s-coldfold" $name) -}}
{{- if gt (len $name) 43 -}}
{{- $name = printf "%s-%s" (trunc 36 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- .Values.fullnameOverride | default $name -}}
{{- end }}

{{- define "coldfold.selector" -}}
app.kubernetes.io/name: coldfold
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "coldfold.labels" -}}
{{ include "coldfold.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ SUFFIX). */}}
{{- define "coldfold.metadata" -}}
{{- $root := first . -}}
name: {{ include "coldfold.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "coldfold.labels" $root | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "coldfold.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end }}

{{- define "coldfold.sparkSecret" -}}
{{ .Values.spark.existingSecret | default (printf "%s-spark" (include "coldfold.name" .)) }}
{{- end }}

{{/* Empty unless some job runs on Spark. */}}
{{- define "coldfold.usesSpark" -}}
{{- range .Values.jobs }}{{ if and .enabled (eq (.engine | default "") "spark") }}yes{{ end }}{{ end -}}
{{- end }}

{{- define "coldfold.usesOperator" -}}
{{- $wanted := toString .Values.metrics.operator -}}
{{- $found := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" -}}
{{- if and .Values.metrics.enabled (or (eq $wanted "true") (and (eq $wanted "auto") $found)) }}yes{{ end -}}
{{- end }}
