{{- define "crail.rules.account" -}}
- apiGroups: [""]
  resources: [nodes, pods, persistentvolumes, persistentvolumeclaims]
  verbs: [get, list, watch]
- apiGroups: [crail.dev]
  resources: [namenodes, datanodes, objectservers, backings]
  verbs: [get, list, watch]
- apiGroups: [crail.dev]
  resources: [crailnodes]
  verbs: [get, list, watch, create, delete]
- apiGroups: [crail.dev]
  resources: [crailnodes/status]
  verbs: [patch]
{{- end }}

{{- define "crail.rules.manage" -}}
- apiGroups: [crail.dev]
  resources: [namenodes/status, datanodes/status, objectservers/status, backings/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods, persistentvolumeclaims]
  verbs: [create, patch, delete]
# OpenShift lets an object's owner be changed only by someone who may delete that object.
- apiGroups: [""]
  resources: [secrets, services]
  verbs: [get, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, create, patch, delete]
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [list]
# Before a pod is replaced, the operator checks that what its podTemplate names exists.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, create, patch, delete]
# NameNodes with standbys get a Lease, and an account with rights to that and to their Service.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, patch, delete]
- apiGroups: [""]
  resources: [serviceaccounts]
  verbs: [get, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, create, patch, delete]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "crail.rules.lead" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [crail-operator]
  verbs: [get, update]
{{- end }}

{{- $name := include "crail.globalName" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "crail.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "crail.labels" . | nindent 4 }}
{{- include "crail.grant" (dict "root" . "name" (print $name "-account") "rules" "crail.rules.account") }}
{{- include "crail.grant" (dict "root" . "name" (print $name "-lead") "rules" "crail.rules.lead" "namespace" .Release.Namespace) }}
{{- range .Values.watchNamespaces }}
{{- include "crail.grant" (dict "root" $ "name" (print $name "-manage") "rules" "crail.rules.manage" "namespace" .) }}
{{- else }}
{{- include "crail.grant" (dict "root" . "name" (print $name "-manage") "rules" "crail.rules.manage") }}
{{- end }}
