# A pod that knows nothing of Crail, with the cluster of cluster.yaml at /store. It leaves texts
# there for volume-job.yaml, and prints what that makes of them. The chart needs csi.enabled=true.
#
#   kubectl apply -f examples/volume-shell-pod.yaml -f examples/volume-job.yaml
#   kubectl wait --for=condition=Complete job/count-words --timeout=2m
#   kubectl exec texts -- head /store/word-counts.txt
apiVersion: v1
kind: Pod
metadata:
  name: texts
spec:
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 1234
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: shell
      image: debian:bookworm-slim
      command: [sh, -ec]
      args:
        - |
          if [ ! -d /store/texts ]; then
            rm -rf /store/texts.new
            cp -rL /usr/share/common-licenses /store/texts.new
            mv /store/texts.new /store/texts
          fi
          until [ -f /store/word-counts.txt ]; do sleep 1; done
          head -n 3 /store/word-counts.txt
          exec sleep infinity
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: store, mountPath: /store, mountPropagation: HostToContainer}
  volumes:
    - name: store
      csi:
        driver: csi.crail.dev
        volumeAttributes: {path: /}
        nodePublishSecretRef: {name: demo-client}
