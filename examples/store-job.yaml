# Stores a directory tree, Python's standard library, in the cluster of cluster.yaml.
apiVersion: batch/v1
kind: Job
metadata:
  name: store
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: store
          image: crail-operator:0.2.0
          command: [sh, -c]
          args:
            - |
              set -e
              cp -rL /usr/lib/python3.11 /tmp/tree
              crail cp -r /tmp/tree crail:///tree
              echo "stored $(find /tmp/tree -type f | wc -l) files from $CRAIL_LOCATION"
          envFrom:
            - secretRef: {name: demo-client}
          env:
            - name: CRAIL_LOCATION
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
