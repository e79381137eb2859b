{{- /* With --reuse-values, a release of 0.1.0 has no defaults under csi. */ -}}
{{- if (.Values.csi).enabled }}
{{- $kubelet := .Values.csi.kubeletDir | default "/var/lib/kubelet" | clean }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.crail.dev
  labels: {{- include "crail.labels" . | nindent 4 }}
    # OpenShift refuses inline volumes in restricted namespaces unless their driver says this.
    security.openshift.io/csi-ephemeral-volume-profile: restricted
spec:
  attachRequired: false
  podInfoOnMount: true
  # The kubelet sends the Secret again whenever it syncs the pod, so the driver reads no Secrets.
  requiresRepublish: true
  # Any user may use a mount, so the kubelet need not go through the store to change groups.
  fsGroupPolicy: None
  volumeLifecycleModes: [Persistent, Ephemeral]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "crail.name" . }}-csi
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "crail.labels" . | nindent 4 }}
spec:
  selector:
    # The name differs from the operator's, whose pods a NameNode's NetworkPolicy lets in.
    matchLabels: &selector
      app.kubernetes.io/name: crail-csi
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: *selector
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The driver finds each pod's sandbox, and the processes that it starts outlast it.
      hostPID: true
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux") (.Values.csi.nodeSelector | default dict)) }}
      tolerations: [{operator: Exists}]
      priorityClassName: {{ include "crail.memberPriorityClass" . }}
      containers:
        - name: driver
          image: {{ include "crail.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python3, -m, crail_csi]
          args:
            - --node=$(NODE_NAME)
            - --registry=/registry
            - --state=/run/crail-csi
            - --cgroups=/cgroups
            - --socket-dir=/run/crail
          env:
            - {name: CRAIL_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: pods, mountPath: {{ print $kubelet "/pods" | quote }}, mountPropagation: Bidirectional}
            - {name: registry, mountPath: /registry}
            - {name: state, mountPath: /run/crail-csi}
            - {name: cgroups, mountPath: /cgroups}
            - {name: read-ahead, mountPath: /sys/devices/virtual/bdi}
            - {name: sockets, mountPath: /run/crail, readOnly: true}
      volumes:
        - {name: pods, hostPath: {path: {{ print $kubelet "/pods" | quote }}, type: Directory}}
        - {name: registry, hostPath: {path: {{ print $kubelet "/plugins_registry" | quote }}, type: Directory}}
        - {name: state, hostPath: {path: /run/crail-csi, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # The container's own /sys may be read-only, even though it is privileged.
        - {name: read-ahead, hostPath: {path: /sys/devices/virtual/bdi, type: Directory}}
        - {name: sockets, hostPath: {path: /run/crail, type: DirectoryOrCreate}}
{{- end }}
