{{/* What all pods share. Each takes a dict of "root" and the keys that it names. */}}

{{- define "coldfold.podMetadata" -}}
labels:
  {{- $own := include "coldfold.labels" .root | fromYaml }}
  {{- $_ := set $own "app.kubernetes.io/component" .component }}
  {{- merge $own .root.Values.podLabels | toYaml | nindent 2 }}
{{- with merge (dict) .root.Values.podAnnotations (.annotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "coldfold.pod" -}}
serviceAccountName: {{ include "coldfold.name" .root }}-{{ .account }}
automountServiceAccountToken: {{ eq .account "driver" }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The caller goes on with the list "env". */}}
{{- define "coldfold.container" -}}
image: {{ include "coldfold.image" .root | quote }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
workingDir: /tmp
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  {{- if .spark }}
  - {name: spark, mountPath: /etc/coldfold, readOnly: true}
  {{- end }}
  {{- range concat (.mounts | default list) .root.Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- with .root.Values.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
env:
  - {name: HOME, value: /tmp}
  - {name: TMPDIR, value: /tmp}
  - {name: COLDFOLD_LOG, value: json}
  - {name: COLDFOLD_IN_REGION, value: "true"}
  - {name: COLDFOLD_REPOSITORY, value: {{ quote .root.Values.repository }}}
  {{- range .root.Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "coldfold.volumes" -}}
- name: scratch
  emptyDir: {sizeLimit: {{ .scratchSize }}}
{{- range .root.Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
