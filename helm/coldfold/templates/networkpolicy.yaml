{{- if .Values.networkPolicy.enabled }}
{{- $labels := include "coldfold.selector" . | fromYaml }}
{{- $notMetrics := dict "key" "app.kubernetes.io/component" "operator" "NotIn" "values" (list "metrics") }}
{{- $jobs := dict "matchLabels" $labels "matchExpressions" (list $notMetrics) | toJson }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "coldfold.metadata" (list . "all") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ toJson $labels }}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports:
        {{- range .Values.networkPolicy.egressPorts }}
        - {port: {{ int . }}, protocol: TCP}
        {{- end }}
    {{- if hasPrefix "s3:" .Values.repository }}
    # The EKS Pod Identity agent. The node's own role stays out of reach.
    - to: [{ipBlock: {cidr: 169.254.170.23/32}}, {ipBlock: {cidr: "fd00:ec2::23/128"}}]
      ports: [{port: 80, protocol: TCP}]
    {{- else if hasPrefix "gs:" .Values.repository }}
    # GKE's workload identity server, with and without Dataplane V2.
    - to: [{ipBlock: {cidr: 169.254.169.254/32}}, {ipBlock: {cidr: 169.254.169.252/32}}]
      ports: [{port: 80, protocol: TCP}, {port: 988, protocol: TCP}]
    {{- end }}
    {{- range .Values.networkPolicy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- if include "coldfold.usesSpark" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "coldfold.metadata" (list . "spark") | nindent 2 }}
spec:
  podSelector: {{ $jobs }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {{ $jobs }}}]
  egress:
    - to: [{podSelector: {{ $jobs }}}]
{{- end }}
{{- /* A rule with no peers would admit everyone. */}}
{{- if and .Values.metrics.enabled .Values.networkPolicy.metricsFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "coldfold.metadata" (list . "metrics") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "coldfold.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.metricsFrom }}
      ports: [{port: {{ int .Values.metrics.port }}, protocol: TCP}]
{{- end }}
{{- end }}
