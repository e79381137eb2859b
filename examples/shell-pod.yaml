# A pod in which to run `crail` against the cluster of cluster.yaml, by `kubectl exec`.
apiVersion: v1
kind: Pod
metadata:
  name: shell
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: shell
      image: crail-operator:0.2.0
      command: [sleep, infinity]
      envFrom:
        - secretRef: {name: demo-client}
