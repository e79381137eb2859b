# Made by `make crds` from operator/crail_operator/api; edit the models there.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: backings.crail.dev
spec:
  group: crail.dev
  names:
    kind: Backing
    listKind: BackingList
    plural: backings
    singular: backing
    categories:
    - crail
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].status
    - name: Cluster
      type: string
      jsonPath: .spec.nameNode
      priority: 1
    - name: Wanted
      type: integer
      jsonPath: .spec.replicas
      priority: 1
    - name: Serving
      type: integer
      jsonPath: .status.readyReplicas
      priority: 1
    - name: Path
      type: string
      jsonPath: .spec.path
    - name: URL
      type: string
      jsonPath: .spec.url
    - name: Size
      type: string
      jsonPath: .status.size
    - name: Resident
      type: string
      jsonPath: .status.resident
    - name: Preloaded
      type: string
      jsonPath: .status.preloaded
    - name: Dirty
      type: integer
      jsonPath: .status.dirtyFiles
    - name: Conflicts
      type: integer
      jsonPath: .status.conflictingFiles
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A set of servers that make a bucket appear as a directory of a Crail cluster.
        type: object
        required:
        - spec
        properties:
          spec:
            description: What is wanted.
            required:
            - nameNode
            - path
            - url
            type: object
            x-kubernetes-validations:
            - message: 'url may hold no password or query, since many can read it: put keys in secretRef'
              rule: '!self.url.matches(''://[^/@]*:[^@]*@|[?]'')'
            - message: 'url may hold no user, since that may be a token: put it in secretRef'
              rule: '!self.url.matches(''://[^/]*@'') || self.url.matches(''(?i)^ *(abfss?|az)://'')'
            properties:
              image:
                description: The servers' image; by default the operator's own. A new one is set in place.
                pattern: ^\S+$
                type: string
              resources:
                description: CPU and memory of the server process. A DataNode's capacity is added to them.
                type: object
                properties:
                  requests:
                    additionalProperties:
                      maxLength: 32
                      minimum: 0
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                      x-kubernetes-int-or-string: true
                    description: What the server is sure to get. Write half a CPU as `500m`, or as `"0.5"`
                      in quotes.
                    type: object
                    x-kubernetes-validations:
                    - message: 'memory: must be a Kubernetes quantity, such as 512Mi, 4Gi or 4G (not 4GiB
                        or 4g)'
                      rule: '!(''memory'' in self) || string(self[''memory'']) == ''0'' || isQuantity(string(self[''memory'']))'
                    - message: 'memory: m means a thousandth of a byte: did you mean Mi, as in 512Mi?'
                      rule: '!(''memory'' in self) || string(self[''memory'']) == ''0'' || !isQuantity(string(self[''memory'']))
                        || !(string(self[''memory'']).endsWith(''m'') && quantity(string(self[''memory''])).isLessThan(quantity(''1Mi'')))'
                    - message: 'memory: must be from 1Mi to 1Pi; a bare number is bytes'
                      rule: '!(''memory'' in self) || string(self[''memory'']) == ''0'' || !isQuantity(string(self[''memory'']))
                        || !quantity(string(self[''memory''])).isLessThan(quantity(''1Mi'')) && !quantity(string(self[''memory''])).isGreaterThan(quantity(''1Pi''))'
                  limits:
                    additionalProperties:
                      maxLength: 32
                      minimum: 0
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                      x-kubernetes-int-or-string: true
                    description: The most that the server may use.
                    type: object
                    x-kubernetes-validations:
                    - message: 'memory: must be a Kubernetes quantity, such as 512Mi, 4Gi or 4G (not 4GiB
                        or 4g)'
                      rule: '!(''memory'' in self) || string(self[''memory'']) == ''0'' || isQuantity(string(self[''memory'']))'
                    - message: 'memory: m means a thousandth of a byte: did you mean Mi, as in 512Mi?'
                      rule: '!(''memory'' in self) || string(self[''memory'']) == ''0'' || !isQuantity(string(self[''memory'']))
                        || !(string(self[''memory'']).endsWith(''m'') && quantity(string(self[''memory''])).isLessThan(quantity(''1Mi'')))'
                    - message: 'memory: must be from 1Mi to 1Pi; a bare number is bytes'
                      rule: '!(''memory'' in self) || string(self[''memory'']) == ''0'' || !isQuantity(string(self[''memory'']))
                        || !quantity(string(self[''memory''])).isLessThan(quantity(''1Mi'')) && !quantity(string(self[''memory''])).isGreaterThan(quantity(''1Pi''))'
              placement:
                description: Where members may run, and how they are spread.
                type: object
                properties:
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: Labels that a member's node must have.
                    type: object
                  tolerations:
                    description: Taints that a member's node may have.
                    items:
                      type: object
                      properties:
                        key:
                          description: The taint's key. With `Exists`, leave it out to match every taint.
                          type: string
                        operator:
                          default: Equal
                          description: Whether the taint's value must equal `value`.
                          enum:
                          - Equal
                          - Exists
                          type: string
                        value:
                          description: The taint's value.
                          type: string
                        effect:
                          description: The taint's effect. Leave it out to match all.
                          enum:
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                        tolerationSeconds:
                          description: How long a pod stays after a NoExecute taint appears. It then goes
                            without a drain.
                          type: integer
                    type: array
                  strategy:
                    default: Spread
                    description: '`Spread` keeps members apart, racks first. `Pack` puts them beside others
                      of the cluster.'
                    enum:
                    - Spread
                    - Pack
                    type: string
                  maxPerNode:
                    description: The most members of this resource to place on one node.
                    minimum: 1
                    type: integer
                  priority:
                    default: 0
                    description: Resources with a higher priority are placed first. It evicts nothing.
                    type: integer
              rdma:
                description: Serve over RDMA as well. Leave it out for TCP alone.
                required:
                - resourceName
                type: object
                properties:
                  resourceName:
                    description: The device plugin's resource, such as `nvidia.com/rdma_vf`. Each member
                      takes one unit.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9][-A-Za-z0-9_.]*$
                    type: string
                  network:
                    description: A Multus attachment, as `name` or `namespace/name`.
                    pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
              rpc:
                description: Tuning of the RPC server.
                type: object
                properties:
                  affinity:
                    description: The CPUs that serve calls.
                    items:
                      minimum: 0
                      type: integer
                    type: array
                  polling:
                    description: 'Spin on completion queues rather than wait for events: lower latency,
                      one busy CPU.'
                    type: boolean
                  maxInline:
                    description: The largest message, in bytes, that is sent inside its work request.
                    minimum: 0
                    type: integer
                  recvQueue:
                    description: Receive buffers per connection.
                    minimum: 1
                    type: integer
                  sendQueue:
                    description: Send buffers per connection.
                    minimum: 1
                    type: integer
                  pollSize:
                    description: The most completions taken in one poll.
                    minimum: 1
                    type: integer
                  clusterSize:
                    description: Connections per completion queue.
                    minimum: 1
                    type: integer
              podTemplate:
                description: '`metadata` and `spec` to lay over each pod as a strategic merge. The container
                  is `crail`.'
                type: object
                x-kubernetes-preserve-unknown-fields: true
              nameNode:
                description: The NameNode, in this namespace, whose cluster the members join.
                maxLength: 54
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: 'cannot be changed: make a new resource for the other cluster'
                  rule: self == oldSelf
              replicas:
                default: 1
                description: How many members there are. `kubectl scale` sets it.
                maximum: 10000
                minimum: 0
                type: integer
              path:
                description: The directory in the store where the objects appear.
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: must be a directory in the store, such as /data, and not a URL
                  rule: '!self.contains(''://'')'
                - message: must not begin or end with a space
                  rule: self == self.trim()
                - message: must not have .. in it
                  rule: '!self.matches(''(^|/)[.][.](/|$)'')'
                - message: must be a directory below the root, such as /data
                  rule: '!self.matches(''^[/.]*$'')'
              url:
                description: The bucket and a prefix, such as `s3://bucket/images`, or another fsspec
                  URL.
                maxLength: 2048
                type: string
                x-kubernetes-validations:
                - message: must be a URL, such as s3://BUCKET/PREFIX
                  rule: self.trim().matches('^[A-Za-z][A-Za-z0-9+.-]*://.')
              secretRef:
                description: Its keys, such as `AWS_ACCESS_KEY_ID`, become variables. A change replaces
                  the pods.
                required:
                - name
                type: object
                properties:
                  name:
                    description: A Secret in this namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
              serviceAccountName:
                description: The pods' service account, for a bucket that trusts a workload identity.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              writeBack:
                default: false
                description: Send changes to the bucket. Otherwise the directory is read-only.
                type: boolean
              preload:
                default: false
                description: Load every object now. `status.preloaded` shows how far that is.
                type: boolean
              refreshSeconds:
                description: How soon a change in the bucket shows. By default 60.
                maximum: 604800
                minimum: 1
                type: integer
          status:
            description: What the operator last saw.
            type: object
            properties:
              observedGeneration:
                description: The generation of the spec that this describes.
                type: integer
              conditions:
                description: '`Ready`; for a NameNode or a Backing, `Degraded`; and for a NameNode, `Upgraded`.'
                items:
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                  properties:
                    type:
                      description: '`Ready`: all members serve as the spec says. `Degraded`: data is missing
                        or at risk.'
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause in one word.
                      type: string
                    message:
                      description: The cause in full.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                type: array
              replicas:
                description: How many members have a pod.
                type: integer
              readyReplicas:
                description: How many members serve.
                type: integer
              selector:
                description: The label selector of the members' pods.
                type: string
              refusals:
                description: Nodes that lately refused a member.
                items:
                  required:
                  - node
                  - message
                  - count
                  - retryAt
                  type: object
                  properties:
                    node:
                      description: The node that did not take a member.
                      type: string
                    message:
                      description: What the scheduler or the kubelet said.
                      type: string
                    count:
                      description: How many times in a row.
                      type: integer
                    retryAt:
                      description: When the node may be tried again.
                      format: date-time
                      type: string
                type: array
              files:
                description: How many files the directory has.
                type: integer
              size:
                description: Their size, rounded.
                type: string
              residentFiles:
                description: How many of them are wholly in the store.
                type: integer
              resident:
                description: How much is in the store, rounded.
                type: string
              dirtyFiles:
                description: How many files have changes that the bucket lacks.
                type: integer
              dirty:
                description: Their size, rounded.
                type: string
              dirtySince:
                description: When the oldest of those changes was made.
                format: date-time
                type: string
              conflictingFiles:
                description: How many dirty files are held back, because their objects have changed too.
                type: integer
              refusedKeys:
                description: How many objects are left out, because their keys make no path.
                type: integer
              preloaded:
                description: With `preload`, how far that is, up to `100%`.
                type: string
              lastUpdateTime:
                description: When the figures last changed. They stay as they are while the NameNode does
                  not answer.
                format: date-time
                type: string
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: the name may have at most 63 characters
