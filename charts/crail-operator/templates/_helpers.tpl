{{- define "crail.name" -}}
{{- if contains "crail-operator" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-crail-operator{{ end -}}
{{- end }}

{{/* Cluster-wide names carry the namespace, so that releases in two namespaces do not collide. */}}
{{- define "crail.globalName" -}}
{{ include "crail.name" . }}-{{ .Release.Namespace }}
{{- end }}

{{- define "crail.memberPriorityClass" -}}
{{ .Values.memberPriorityClassName | default (print (include "crail.globalName" .) "-member") }}
{{- end }}

{{- define "crail.image" -}}
{{- /* YAML has made a number of it: 1.0 would become 1, and 20240101 2.0240101e+07. */ -}}
{{- if kindIs "float64" .Values.image.tag }}{{ fail "image.tag is a number: put it in quotes" }}{{ end -}}
{{- if contains "://" .Values.image.repository }}{{ fail "image.repository is a URL: leave out its scheme" }}{{ end -}}
{{- if contains "@" .Values.image.repository }}{{ fail "image.repository has a digest: give image.tag as TAG@sha256:..." }}{{ end -}}
{{- if hasPrefix ":" (toString .Values.image.tag) }}{{ fail "image.tag begins with a colon: leave that out" }}{{ end -}}
{{- if regexMatch ":[^/]*$" .Values.image.repository }}{{ fail "image.repository ends in a tag: give that as image.tag" }}{{ end -}}
{{ .Values.image.repository | trimAll "/" }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "crail.selector" -}}
app.kubernetes.io/name: crail-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "crail.labels" -}}
{{ include "crail.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A role and its binding. Takes root, name, rules, and a namespace unless it is cluster-wide. */}}
{{- define "crail.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") }}
{{- range $object := list $kind (print $kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "crail.labels" $.root | nindent 4 }}
{{- if eq $object $kind }}
rules: {{- include $.rules $.root | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "crail.name" $.root }}
    namespace: {{ quote $.root.Release.Namespace }}
{{- end }}
{{- end }}
{{- end }}
