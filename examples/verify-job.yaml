# Reads back every byte that store-job.yaml stored.
apiVersion: batch/v1
kind: Job
metadata:
  name: verify
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: verify
          image: crail-operator:0.2.0
          command: [python3, -c]
          args:
            - |
              import os, pathlib, crail

              tree = pathlib.Path("/usr/lib/python3.11")
              files = [path for path in tree.rglob("*") if path.is_file()]
              fs = crail.connect()
              stored = fs.get_many([f"/tree/{path.relative_to(tree)}" for path in files])
              for path, data in zip(files, stored, strict=True):
                  if data != path.read_bytes():
                      raise SystemExit(f"{path} differs")
              size, node = sum(map(len, stored)), os.environ["CRAIL_LOCATION"]
              print(f"verified {len(files)} files, {size} bytes, on {node}; blocks: {fs.counters()}")
          envFrom:
            - secretRef: {name: demo-client}
          env:
            - name: CRAIL_LOCATION
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
