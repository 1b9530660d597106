{{- $accounts := dict "worker" .Values.serviceAccounts.jobs }}
{{- if include "coldfold.usesSpark" . }}{{ $_ := set $accounts "driver" .Values.serviceAccounts.jobs }}{{ end }}
{{- if .Values.metrics.enabled }}{{ $_ := set $accounts "metrics" .Values.serviceAccounts.metrics }}{{ end }}
{{- range $name, $account := $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "coldfold.metadata" (list $ $name) | nindent 2 }}
  {{- with $account.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
{{- if $accounts.driver }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "coldfold.metadata" (list . "driver") | nindent 2 }}
rules:
  # Spark's ConfigMaps, Services and volume claims are turned off, in jobs/coldfold_jobs/kubernetes/engine.py.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "coldfold.metadata" (list . "driver") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "coldfold.name" . }}-driver
subjects:
  - kind: ServiceAccount
    name: {{ include "coldfold.name" . }}-driver
    namespace: {{ quote .Release.Namespace }}
{{- end }}
