{{- $name := include "crail.globalName" . -}}
{{- $kinds := list "namenodes" "datanodes" "objectservers" "backings" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels: {{- include "crail.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [crail.dev]
    resources:
      {{- range $kinds }}
      - {{ . }}
      - {{ . }}/status
      - {{ . }}/scale
      {{- end }}
    verbs: [get, list, watch]
---
# It leaves out the status, in which the operator keeps what it must be able to trust.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels: {{- include "crail.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [crail.dev]
    resources:
      {{- range $kinds }}
      - {{ . }}
      - {{ . }}/scale
      {{- end }}
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
# The operator acts with its own rights. So a field that directs them may be set only by someone
# who could do the same by hand. Whoever leaves such a field as it is needs no right for it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-rights
  labels: {{- include "crail.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- with .Values.watchNamespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
    resourceRules:
      - apiGroups: [crail.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: {{ append $kinds "namenodes/scale" | toJson }}
  variables:
    - name: spec
      expression: dyn(object.spec)
    - name: old
      expression: "oldObject == null ? dyn({}) : dyn(oldObject.spec)"
    - name: changed
      expression: >-
        variables.spec.filter(field,
          !(field in variables.old) || variables.old[field] != variables.spec[field])
    # A Backing's pod holds the token, and copies files between the store and wherever it is sent.
    # Without its Secret it would use the node's identity, so to remove that field counts too.
    - name: backingFields
      expression: >-
        ['url', 'path', 'writeBack', 'secretRef', 'serviceAccountName'].filter(field,
          field in variables.changed || (field in variables.old && !(field in variables.spec)))
    - name: podFields
      expression: >-
        ['image', 'podTemplate', 'rdma'].filter(field, field in variables.changed)
        + variables.backingFields
        + ('localAccess' in variables.changed && variables.spec.localAccess ? ['localAccess'] : [])
        + (variables.spec.?placement.?tolerations.orValue([]).all(toleration,
            toleration in variables.old.?placement.?tolerations.orValue([]))
          ? [] : ['placement.tolerations'])
  validations:
    - expression: >-
        size(variables.podFields) == 0
        || authorizer.group('').resource('pods').namespace(request.namespace)
          .check('create').allowed()
      messageExpression: >-
        'spec.' + variables.podFields[0] + ' needs the right to create pods in this namespace'
      reason: Forbidden
    - expression: >-
        !('tokenSecretRef' in variables.changed)
        || authorizer.group('').resource('secrets').namespace(request.namespace)
          .name(variables.spec.tokenSecretRef.name).check('get').allowed()
      message: spec.tokenSecretRef needs the right to get that Secret
      reason: Forbidden
    - expression: >-
        !('secretRef' in variables.changed)
        || authorizer.group('').resource('secrets').namespace(request.namespace)
          .name(variables.spec.secretRef.name).check('get').allowed()
      message: spec.secretRef needs the right to get that Secret
      reason: Forbidden
    # Standbys come with an account that may change their Service, and any pod could run as that.
    - expression: >-
        request.resource.resource != 'namenodes'
        || variables.spec.?replicas.orValue(1) == 1 || variables.old.?replicas.orValue(1) > 1
        || authorizer.group('').resource('services').namespace(request.namespace)
          .name(object.metadata.name + '-namenode').check('patch').allowed()
      message: spec.replicas above 1 needs the right to patch the NameNode's Service
      reason: Forbidden
    - expression: >-
        !('networkPolicy' in variables.changed)
        || authorizer.group('networking.k8s.io').resource('networkpolicies')
          .namespace(request.namespace).check('create').allowed()
      message: spec.networkPolicy needs the right to create NetworkPolicies in this namespace
      reason: Forbidden
    - expression: >-
        !('deletionPolicy' in variables.changed) || variables.spec.deletionPolicy != 'Delete'
        || authorizer.group('').resource('persistentvolumeclaims').namespace(request.namespace)
          .check('delete').allowed()
      message: "spec.deletionPolicy: Delete needs the right to delete claims in this namespace"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-rights
  labels: {{- include "crail.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-rights
  validationActions: [Deny]
