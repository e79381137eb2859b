{{- $name := print (include "crail.globalName" .) "-dirty-files" -}}
# The operator uses no finalizers, so this is how whoever deletes a Backing hears what it leaves.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "crail.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [crail.dev]
        apiVersions: ["*"]
        operations: [DELETE]
        resources: [backings]
  validations:
    - expression: oldObject.?status.?dirtyFiles.orValue(0) == 0
      messageExpression: >-
        string(oldObject.status.dirtyFiles) + ' dirty files have not reached the bucket. They stay'
        + ' in the store, and are written back if you apply this Backing again.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "crail.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Warn]
