{{- define "crail.monitoring.metadata" -}}
name: {{ include "crail.name" . }}
namespace: {{ quote .Release.Namespace }}
labels: {{- merge (dict) .Values.monitoring.labels (include "crail.labels" . | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "crail.monitoring.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "crail.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- set (include "crail.monitoring.metadata" . | fromYaml) "name" (print (include "crail.name" .) "-members") | toYaml | nindent 2 }}
spec:
  namespaceSelector:
    {{- if .Values.watchNamespaces }}
    matchNames: {{ toJson .Values.watchNamespaces }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: crail-operator
  # Prometheus spells this label crail_dev_cluster.
  podTargetLabels: [crail.dev/cluster]
  podMetricsEndpoints:
    - port: http
{{- end }}

{{- if .Values.monitoring.alertRules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "crail.monitoring.metadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "crail.monitoring.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  crail.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
