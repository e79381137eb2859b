# A cluster that serves over RDMA, on two nodes whose cards a device plugin shares as rdma/hca.
# Its pods use the host's network, which has the card's address. With SR-IOV, give each `rdma` its
# plugin's resourceName and a Multus `network`, and drop the podTemplate.
apiVersion: crail.dev/v1alpha1
kind: NameNode
metadata:
  name: demo
spec:
  replication: 2
  rdma: {resourceName: rdma/hca}
  podTemplate:
    spec: {hostNetwork: true}
---
apiVersion: crail.dev/v1alpha1
kind: DataNode
metadata:
  name: demo
spec:
  nameNode: demo
  replicas: 2
  capacity: 256Mi
  rdma: {resourceName: rdma/hca}
  placement: {maxPerNode: 1}  # They listen on the host's ports.
  podTemplate:
    spec: {hostNetwork: true}
---
apiVersion: crail.dev/v1alpha1
kind: ObjectServer
metadata:
  name: demo
spec:
  nameNode: demo
  rdma: {resourceName: rdma/hca}
  podTemplate:
    spec: {hostNetwork: true}
