# Writes the input for shuffle-job.yaml, so that its workers can be placed near it.
apiVersion: batch/v1
kind: Job
metadata:
  name: shuffle-input
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: writer
          image: crail-operator:0.2.0
          command: [python3, /job/shuffle.py, --input-only]
          envFrom:
            - secretRef: {name: demo-client}
          env:
            - name: CRAIL_LOCATION
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          volumeMounts:
            - {name: job, mountPath: /job}
      volumes:
        - name: job
          configMap: {name: shuffle}
