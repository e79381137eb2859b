apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "crail.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "crail.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "crail.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "crail.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "crail.name" . }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      # A replica that stands by is of use only on another node.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          # Replicas may share a node only if no other can take them, as in a cluster of one.
          nodeTaintsPolicy: Honor
          # During an upgrade, the pods that are about to go must not count.
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "crail.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "crail.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [crail-operator]
          args:
            - {{ print "--image=" (include "crail.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.imagePullSecrets }}
            - --image-pull-secret={{ .name }}
            {{- end }}
            - --priority-class={{ include "crail.memberPriorityClass" . }}
            - --namespace={{ .Release.Namespace }}
            {{- range .Values.watchNamespaces }}
            - --watch-namespace={{ . }}
            {{- end }}
            - --rack-label={{ .Values.rackLabel }}
            - --cluster-domain={{ .Values.clusterDomain }}
            - --dead-node-grace={{ int .Values.deadNodeGraceSeconds }}
            - --log-level={{ .Values.logLevel }}
            - --bind=$(POD_IP)
          env:
            - {name: CRAIL_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - name: POD_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: health, containerPort: 8080}
            - {name: http, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 15
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
