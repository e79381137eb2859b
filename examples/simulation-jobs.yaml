# Runs simulation.py in the cluster of cluster.yaml: four ranks, and a reader that follows them.
#   kubectl create configmap simulation --from-file=examples/simulation.py
#   kubectl apply -f examples/simulation-jobs.yaml
#   kubectl logs -f job/simulation-reader
apiVersion: crail.dev/v1alpha1
kind: ObjectServer
metadata:
  name: demo
spec:
  nameNode: demo
  replicas: 2
---
apiVersion: batch/v1
kind: Job
metadata:
  name: simulation-ranks
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: rank
          image: crail-operator:0.2.0
          command: [sh, -c, "exec python3 /example/simulation.py --steps 300 --rank $JOB_COMPLETION_INDEX"]
          envFrom:
            - secretRef: {name: demo-client}
          volumeMounts:
            - {name: example, mountPath: /example}
      volumes:
        - {name: example, configMap: {name: simulation}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: simulation-reader
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: reader
          image: crail-operator:0.2.0
          command: [python3, /example/simulation.py, --steps, "300", --follow]
          envFrom:
            - secretRef: {name: demo-client}
          volumeMounts:
            - {name: example, mountPath: /example}
      volumes:
        - {name: example, configMap: {name: simulation}}
