# Runs bucket_training.py in the cluster of cluster.yaml. Put your bucket's name for my-bucket.
#   python examples/bucket_training.py --make-shards s3://my-bucket/shards
#   kubectl create secret generic bucket-keys \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl create configmap bucket-training --from-file=examples/bucket_training.py
#   kubectl apply -f examples/bucket-training.yaml
#   kubectl logs -f job/bucket-training
apiVersion: crail.dev/v1alpha1
kind: Backing
metadata:
  name: shards
spec:
  nameNode: demo
  path: /train/shards
  url: s3://my-bucket/shards
  secretRef: {name: bucket-keys}
  preload: true
---
apiVersion: crail.dev/v1alpha1
kind: Backing
metadata:
  name: checkpoints
spec:
  nameNode: demo
  path: /train/checkpoints
  url: s3://my-bucket/checkpoints
  secretRef: {name: bucket-keys}
  writeBack: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: bucket-training
spec:
  template:
    spec:
      restartPolicy: OnFailure
      initContainers:
        - name: wait-for-directories
          image: crail-operator:0.2.0
          command: [sh, -c, "until crail ls /train/shards && crail ls /train/checkpoints; do sleep 1; done"]
          envFrom:
            - secretRef: {name: demo-client}
      containers:
        - name: trainer
          image: crail-operator:0.2.0
          command: [python3, /example/bucket_training.py, --epochs, "3"]
          envFrom:
            - secretRef: {name: demo-client}
          volumeMounts:
            - {name: example, mountPath: /example}
      volumes:
        - {name: example, configMap: {name: bucket-training}}
