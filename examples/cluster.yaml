# A small cluster. Its journal takes a claim of the default storage class.
apiVersion: crail.dev/v1alpha1
kind: NameNode
metadata:
  name: demo
spec:
  storage:
    size: 2Gi
---
apiVersion: crail.dev/v1alpha1
kind: DataNode
metadata:
  name: demo
spec:
  nameNode: demo
  replicas: 3
  capacity: 256Mi
