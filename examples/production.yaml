# A cluster that outlasts the loss of any one node. It needs two nodes, and a third to replace one.
apiVersion: crail.dev/v1alpha1
kind: NameNode
metadata:
  name: demo
spec:
  replicas: 2 # A leader and a standby, each with a claim of the default storage class.
  storage:
    size: 10Gi
  networkPolicy: {} # Only the pods of this namespace may connect.
---
apiVersion: crail.dev/v1alpha1
kind: DataNode
metadata:
  name: demo
spec:
  nameNode: demo
  replicas: 3
  medium: Disk # Blocks in memory would not outlast a power cut of every node.
  capacity: 8Gi
---
apiVersion: crail.dev/v1alpha1
kind: ObjectServer
metadata:
  name: demo
spec:
  nameNode: demo
  replicas: 2
