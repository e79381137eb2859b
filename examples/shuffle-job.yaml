# Three workers run shuffle.py on the cluster of cluster.yaml. Delete one: the answer is the same.
# The annotation and the gate have them placed on the nodes that hold their input.
#
#   kubectl create configmap shuffle --from-file examples/shuffle.py
#   kubectl apply -f examples/shuffle-input-job.yaml
#   kubectl wait --for=condition=Complete job/shuffle-input --timeout=2m
#   kubectl apply -f examples/shuffle-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: shuffle
spec:
  parallelism: 3
  template:
    metadata:
      annotations: {crail.dev/near: "demo:/sales/days"}
    spec:
      schedulingGates: [{name: crail.dev/placement}]
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: worker
          image: crail-operator:0.2.0
          command: [python3, /job/shuffle.py]
          envFrom:
            - secretRef: {name: demo-client}
          env:
            - name: CRAIL_LOCATION
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: PAUSE, value: "1"}
          volumeMounts:
            - {name: job, mountPath: /job}
      volumes:
        - name: job
          configMap: {name: shuffle}
