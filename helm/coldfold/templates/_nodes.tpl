{{/* The label of each provider's spot nodes, and whether it is a taint too. */}}
{{- define "coldfold.presets" -}}
{{- dict
  "eks" (dict "label" "eks.amazonaws.com/capacityType" "value" "SPOT")
  "karpenter" (dict "label" "karpenter.sh/capacity-type" "value" "spot")
  "gke" (dict "label" "cloud.google.com/gke-spot" "value" "true" "tainted" true)
  "aks" (dict "label" "kubernetes.azure.com/scalesetpriority" "value" "spot" "tainted" true)
  | toJson
-}}
{{- end }}

{{/*
All presets, since one cluster can have both EKS's spot nodes and Karpenter's.
NotIn also matches a node without the label, which is how GKE and AKS mark on-demand nodes.
*/}}
{{- define "coldfold.onDemandNodes" -}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            {{- range include "coldfold.presets" . | fromJson }}
            - {key: {{ .label }}, operator: NotIn, values: [{{ quote .value }}]}
            {{- end }}
{{- range $field, $value := pick .Values.driver "nodeSelector" "tolerations" "priorityClassName" }}
{{- with $value }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "coldfold.spotNodes" -}}
{{- $presets := include "coldfold.presets" . | fromJson -}}
{{- if ne .Values.executors.spot "any" }}{{ $presets = pick $presets .Values.executors.spot }}{{ end -}}
{{- $selector := deepCopy .Values.executors.nodeSelector -}}
tolerations:
  {{- /* The taint of the node group in infra/aws. */}}
  - {key: coldfold/executors, operator: Exists, effect: NoSchedule}
  {{- range $presets }}
  {{- if .tainted }}
  - {key: {{ .label }}, operator: Equal, value: {{ quote .value }}, effect: NoSchedule}
  {{- end }}
  {{- end }}
  {{- range .Values.executors.tolerations }}
  - {{ toJson . }}
  {{- end }}
{{- if eq .Values.executors.spot "any" }}
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      {{- range $presets }}
      - weight: 100
        preference:
          matchExpressions:
            - {key: {{ .label }}, operator: In, values: [{{ quote .value }}]}
      {{- end }}
{{- else }}
{{- range $presets }}{{ $_ := set $selector .label .value }}{{ end }}
{{- end }}
{{- with $selector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.executors.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}
