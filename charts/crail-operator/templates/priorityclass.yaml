{{- if not .Values.memberPriorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "crail.memberPriorityClass" . }}
  labels: {{- include "crail.labels" . | nindent 4 }}
description: For Crail's servers, whose memory may hold the only copy of a file. They preempt nobody.
# The most that a class may have, so that only Kubernetes's own critical pods can preempt a member.
value: 1000000000
preemptionPolicy: Never
{{- end }}
