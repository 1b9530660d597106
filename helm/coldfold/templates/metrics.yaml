{{- if .Values.metrics.enabled }}
{{- $selector := set (include "coldfold.selector" . | fromYaml) "app.kubernetes.io/component" "metrics" | toJson }}
{{- $port := int .Values.metrics.port }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "coldfold.metadata" (list . "metrics") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{ $selector }}
  template:
    metadata:
      {{- include "coldfold.podMetadata" (dict "root" . "component" "metrics") | nindent 6 }}
    spec:
      {{- include "coldfold.pod" (dict "root" . "account" "metrics") | nindent 6 }}
      {{- include "coldfold.onDemandNodes" . | nindent 6 }}
      containers:
        - name: coldfold
          args:
            - coldfold
            - cluster
            - metrics
            - --listen=$(POD_IP)
            - --port={{ $port }}
            - --refresh={{ int .Values.metrics.refreshMinutes }}min
            {{- range .Values.metrics.overdueAfter }}
            - {{ printf "--overdue-after=%s" . | quote }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ $port }}}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 60
          resources: {{ toJson .Values.metrics.resources }}
          {{- include "coldfold.container" (dict "root" .) | nindent 10 }}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      volumes:
        {{- include "coldfold.volumes" (dict "root" . "scratchSize" "64Mi") | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "coldfold.metadata" (list . "metrics") | nindent 2 }}
  {{- if not (include "coldfold.usesOperator" .) }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ quote $port }}
  {{- end }}
spec:
  selector: {{ $selector }}
  ports:
    - {name: metrics, port: {{ $port }}, targetPort: metrics}
{{- if include "coldfold.usesOperator" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "coldfold.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.metrics.operatorLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{ $selector }}
  endpoints:
    - {port: metrics, interval: 60s}
{{- end }}
{{- end }}
