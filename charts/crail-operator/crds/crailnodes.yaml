# Made by `make crds` from operator/crail_operator/api; edit the models there.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: crailnodes.crail.dev
spec:
  group: crail.dev
  names:
    kind: CrailNode
    listKind: CrailNodeList
    plural: crailnodes
    singular: crailnode
  scope: Cluster
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Alive
      type: boolean
      jsonPath: .status.alive
    - name: Rack
      type: string
      jsonPath: .status.rack
    - name: Slots
      type: string
      jsonPath: .status.summary.slots
    - name: CPU-Free
      type: string
      jsonPath: .status.summary.cpuFree
    - name: Memory-Free
      type: string
      jsonPath: .status.summary.memoryFree
    - name: RDMA-Free
      type: string
      jsonPath: .status.summary.rdmaFree
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A Node's resources and slots, as the operator accounts for them.
        type: object
        properties:
          spec:
            description: What is wanted.
            type: object
            properties:
              slots:
                default: 16
                description: The most members that this node takes, of all clusters together.
                maximum: 1000
                minimum: 0
                type: integer
              reserved:
                additionalProperties:
                  maxLength: 32
                  minimum: 0
                  pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                  x-kubernetes-int-or-string: true
                description: 'Amounts that members may not use, such as `memory: 8Gi`.'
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
              unschedulable:
                default: false
                description: Place no more members here. Those that are here stay.
                type: boolean
            default: {}
          status:
            description: What the operator last saw.
            required:
            - alive
            - total
            - used
            - free
            - assignments
            - summary
            type: object
            properties:
              alive:
                description: Whether the Node exists and is Ready.
                type: boolean
              rack:
                description: The value of the Node's rack label.
                type: string
              total:
                additionalProperties:
                  type: string
                description: The Node's allocatable amounts, less `spec.reserved`.
                type: object
              used:
                additionalProperties:
                  type: string
                description: What all pods on the node request, with the members that are on their way
                  to it.
                type: object
              free:
                additionalProperties:
                  type: string
                description: '`total` less `used`. A dead node has nothing free.'
                type: object
              assignments:
                description: The members on this node.
                items:
                  required:
                  - slot
                  - cluster
                  - pod
                  type: object
                  properties:
                    slot:
                      description: The slot's number.
                      type: integer
                    cluster:
                      description: The member's cluster, as `namespace/name`.
                      type: string
                    pod:
                      description: The member's pod.
                      type: string
                type: array
              summary:
                description: The columns of `kubectl get crailnodes`.
                required:
                - slots
                - cpuFree
                - memoryFree
                - rdmaFree
                type: object
                properties:
                  slots:
                    description: Slots in use, and in all.
                    type: string
                  cpuFree:
                    description: Free CPUs.
                    type: string
                  memoryFree:
                    description: Free memory, rounded.
                    type: string
                  rdmaFree:
                    description: Free units of the resources that a `spec.rdma` names, or that have `rdma`
                      in their name.
                    type: string
