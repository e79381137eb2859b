# Made by `make crds` from operator/crail_operator/api; edit the models there.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: namenodes.crail.dev
spec:
  group: crail.dev
  names:
    kind: NameNode
    listKind: NameNodeList
    plural: namenodes
    singular: namenode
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
    - name: Leader
      type: string
      jsonPath: .status.leader
    - name: In-Sync
      type: integer
      jsonPath: .status.inSync
    - name: Used
      type: string
      jsonPath: .status.used
    - name: Free
      type: string
      jsonPath: .status.free
    - name: Upgrade
      type: string
      jsonPath: .status.conditions[?(@.type=="Upgraded")].reason
      priority: 1
    - name: URL
      type: string
      jsonPath: .status.url
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: 'A Crail cluster: the server of names, block maps and small values that others join.'
        type: object
        properties:
          spec:
            description: What is wanted.
            type: object
            x-kubernetes-validations:
            - message: 'an ephemeral NameNode can have no standby: each needs a claim'
              rule: '!has(self.replicas) || self.replicas == 1 || !self.storage.ephemeral'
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
              replicas:
                default: 1
                description: One leads, and the others stand by. Each has a node and a claim of its own.
                maximum: 3
                minimum: 1
                type: integer
              replication:
                description: Copies of each block, unless a file says otherwise. By default two, or one
                  on one host.
                maximum: 8
                minimum: 1
                type: integer
              blockSize:
                description: The size of the blocks into which new files are cut.
                maxLength: 32
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a Kubernetes quantity, such as 512Mi, 4Gi or 4G (not 4GiB or 4g)
                  rule: isQuantity(string(self))
                - message: 'm means a thousandth of a byte: did you mean Mi, as in 512Mi?'
                  rule: '!isQuantity(string(self)) || !(string(self).endsWith(''m'') && quantity(string(self)).isLessThan(quantity(''64Ki'')))'
                - message: must be from 64Ki to 64Mi; a bare number is bytes
                  rule: '!isQuantity(string(self)) || !quantity(string(self)).isLessThan(quantity(''64Ki''))
                    && !quantity(string(self)).isGreaterThan(quantity(''64Mi''))'
                - message: must be a multiple of 4Ki, such as 256Ki or 4Mi
                  rule: '!isQuantity(string(self)) || int(quantity(string(self)).asApproximateFloat())
                    % 4096 == 0'
              sync:
                default: always
                description: '`always` syncs before each reply. With `interval`, a power cut may undo
                  the last 100 ms.'
                enum:
                - interval
                - always
                type: string
              storage:
                description: Where the journal is kept.
                type: object
                x-kubernetes-validations:
                - message: storageClassName cannot be changed
                  rule: 'has(self.storageClassName) ? has(oldSelf.storageClassName) && self.storageClassName
                    == oldSelf.storageClassName : !has(oldSelf.storageClassName)'
                - message: 'an ephemeral journal has no claim: leave out storageClassName'
                  rule: '!(self.ephemeral && has(self.storageClassName))'
                properties:
                  size:
                    default: 2Gi
                    description: The size of the journal's claim. It can grow if its class allows.
                    maxLength: 32
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a Kubernetes quantity, such as 512Mi, 4Gi or 4G (not 4GiB or 4g)
                      rule: isQuantity(string(self))
                    - message: 'm means a thousandth of a byte: did you mean Mi, as in 512Mi?'
                      rule: '!isQuantity(string(self)) || !(string(self).endsWith(''m'') && quantity(string(self)).isLessThan(quantity(''16Mi'')))'
                    - message: must be from 16Mi to 1Pi; a bare number is bytes
                      rule: '!isQuantity(string(self)) || !quantity(string(self)).isLessThan(quantity(''16Mi''))
                        && !quantity(string(self)).isGreaterThan(quantity(''1Pi''))'
                  storageClassName:
                    description: The claim's storage class; by default the cluster's.
                    type: string
                  ephemeral:
                    default: false
                    description: Keep the journal in the pod. When the pod goes, all files go with it.
                    type: boolean
                    x-kubernetes-validations:
                    - message: 'cannot be changed: the journal would be lost'
                      rule: self == oldSelf
                default: {}
              tokenSecretRef:
                description: Your own token, of 16 characters or more. By default the operator makes one.
                required:
                - name
                type: object
                properties:
                  name:
                    description: A Secret in this namespace.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  key:
                    default: CRAIL_TOKEN
                    description: The key that holds the token.
                    type: string
              tokenGraceSeconds:
                default: 86400
                description: How long the old token lasts after a change. Lower it to cut that short.
                maximum: 31622400
                minimum: 0
                type: integer
              tls:
                default: true
                description: Encrypt traffic between hosts. It can be changed while the cluster runs.
                type: boolean
              networkPolicy:
                description: Let only members, the operator and these clients reach the servers. `{}`
                  turns it on.
                type: object
                properties:
                  clients:
                    default:
                    - podSelector: {}
                    description: Who may connect, as in a NetworkPolicy's `from`. By default, the pods
                      of this namespace.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
              deletionPolicy:
                default: Retain
                description: Whether the journal's claim and the token stay when this resource is deleted.
                enum:
                - Retain
                - Delete
                type: string
              paused:
                default: false
                description: Hold the cluster back from the operator's upgrades. All else goes on.
                type: boolean
            default: {}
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
              used:
                description: The space that blocks take, with their copies, rounded.
                type: string
              free:
                description: The space that is left for new blocks, rounded.
                type: string
              lastUpdateTime:
                description: When the figures last changed. They stay as they are while the NameNode does
                  not answer.
                format: date-time
                type: string
              missingBlocks:
                description: How many blocks have no good copy in reach.
                type: integer
              underReplicatedBlocks:
                description: How many blocks are short of copies.
                type: integer
              leader:
                description: The pod that leads.
                type: string
              inSync:
                description: How many members hold every acknowledged change, the leader included.
                type: integer
              url:
                description: Where clients connect.
                type: string
              clusterId:
                description: The id of the cluster's journal. The NameNode starts on no other, unless
                  it is ephemeral.
                type: string
              oldTokenUntil:
                description: After a change of token, when the servers will stop accepting the one before
                  it.
                format: date-time
                type: string
              installed:
                description: The chart's values that this cluster has been given. They trail while an
                  upgrade waits.
                required:
                - image
                - imagePullPolicy
                - imagePullSecrets
                type: object
                properties:
                  image:
                    description: The image of members whose spec names none.
                    type: string
                  imagePullPolicy:
                    description: The members' pull policy.
                    type: string
                  imagePullSecrets:
                    description: The Secrets with which their images are pulled.
                    items:
                      type: string
                    type: array
              upgrade:
                description: The upgrade that is under way.
                required:
                - since
                - readyMembers
                type: object
                properties:
                  since:
                    description: When the cluster's turn began.
                    format: date-time
                    type: string
                  readyMembers:
                    description: How many members were ready then. As many must be ready before the next
                      cluster's turn.
                    type: integer
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 54
          message: the name may have at most 54 characters
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: the name must start with a letter and hold only a-z, 0-9 and -, as a Service's does
