# Counts the words in the files that volume-shell-pod.yaml has left. It uses the Python client, and
# so needs no volume.
apiVersion: batch/v1
kind: Job
metadata:
  name: count-words
spec:
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: count
          image: crail-operator:0.2.0
          command: [python3, -c]
          args:
            - |
              import collections, time
              import crail

              fs = crail.connect()
              while not fs.exists("/texts"):
                  time.sleep(1)
              texts = fs.get_many(path for path, _ in fs.walk("/texts"))
              counts = collections.Counter(word for text in texts for word in text.split())
              lines = (b"%d %s\n" % (count, word) for word, count in counts.most_common())
              fs.put("/word-counts.txt", b"".join(lines))
          envFrom:
            - secretRef: {name: demo-client}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
