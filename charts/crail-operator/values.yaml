# The image of the operator, and of every member whose spec names no other.
image:
  repository: crail-operator
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# Members use these too, so each Secret must be in their namespaces as well: [{name: registry}]
imagePullSecrets: []

# The namespaces in which it runs clusters and may write. Empty means all.
watchNamespaces: []
# The Node label that names a rack.
rackLabel: topology.kubernetes.io/zone
# How long a node must be dead before its members are replaced elsewhere.
deadNodeGraceSeconds: 120
# A PriorityClass of your own for the members. By default the chart makes one that preempts nobody.
memberPriorityClassName: ""
clusterDomain: cluster.local
logLevel: info
# The operator's own: text or json. For a member, set CRAIL_LOG_FORMAT in its podTemplate.
logFormat: text

# One replica acts, under a Lease; others stand by.
replicas: 2
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
priorityClassName: ""

# The driver csi.crail.dev, by which pods mount the store. It is a privileged pod on each node.
csi:
  enabled: false
  kubeletDir: /var/lib/kubelet
  nodeSelector: {}

# The first two need the CRDs of the Prometheus operator.
monitoring:
  podMonitor: false
  alertRules: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # Added to all three, for your Prometheus to select them by.
  labels: {}
