# Runs round_trip.py over RDMA, in the cluster of rdma-cluster.yaml.
#
#   kubectl create configmap round-trip --from-file examples/round_trip.py
#   kubectl apply -f examples/rdma-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: round-trip
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: job
          image: crail-operator:0.2.0
          # RDMA locks memory, and many nodes allow a container only 64 KiB. So it needs IPC_LOCK,
          # which is added below, and which python3-rdma lets a user other than root keep.
          command: [python3-rdma, /job/round_trip.py]
          envFrom:
            - secretRef: {name: demo-client}
          resources:
            limits: {rdma/hca: 1}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          volumeMounts:
            - {name: job, mountPath: /job}
      volumes:
        - name: job
          configMap: {name: round-trip}
