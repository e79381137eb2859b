# What the leader reports is taken by cluster and not by pod, so that a failover restarts no `for`.
groups:
  - name: crail
    rules:
      - alert: CrailBlocksMissing
        expr: max by (namespace, crail_dev_cluster) (crail_blocks_missing) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} blocks of {{ $labels.namespace }}/{{ $labels.crail_dev_cluster }} have no live copy"
          description: Bring their DataNodes back. `crail fsck` names the files.
      - alert: CrailBlocksShortOfCopies
        expr: max by (namespace, crail_dev_cluster) (crail_blocks_under_replicated) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Repair is not finishing in {{ $labels.namespace }}/{{ $labels.crail_dev_cluster }}"
          description: It needs room on enough DataNodes. `crail status` shows them.
      # A cache is meant to fill the store, so it does not count.
      - alert: CrailNearlyFull
        expr: |
          sum by (namespace, crail_dev_cluster) (crail_used_bytes - crail_cached_bytes)
            / sum by (namespace, crail_dev_cluster) (crail_capacity_bytes) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.crail_dev_cluster }} is {{ $value | humanizePercentage }} full"
          description: Add DataNodes or remove files. A full cluster cannot drain a member.
      # Only a leader reports its files. This also holds when no NameNode is left to say anything.
      - alert: CrailNoLeader
        expr: |
          count by (namespace, crail_dev_cluster) (up{crail_dev_cluster!=""})
            unless on (namespace, crail_dev_cluster) crail_files
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No NameNode of {{ $labels.namespace }}/{{ $labels.crail_dev_cluster }} leads"
          description: "Calls wait. `kubectl get namenodes -o wide` says why."
      - alert: CrailNoStandby
        expr: max by (namespace, crail_dev_cluster) (crail_namenodes_in_sync < 2 and crail_namenodes > 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.crail_dev_cluster }} has no standby NameNode in sync"
          description: "None can take over from the leader. `kubectl get namenodes -o wide` says why."
      - alert: CrailNameNodeNearlyFull
        expr: max by (namespace, crail_dev_cluster) (crail_namenode_memory_bytes / crail_namenode_memory_limit_bytes) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The NameNode of {{ $labels.namespace }}/{{ $labels.crail_dev_cluster }} has used {{ $value | humanizePercentage }} of its memory budget"
          description: Raise the NameNode's resources.limits.memory, or remove files.
      - alert: CrailBucketFailing
        expr: max by (namespace, crail_dev_cluster, backing) (crail_backing_failing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The bucket of {{ $labels.namespace }}/{{ $labels.backing }} fails or refuses requests"
          description: "Only what is resident can be read. `kubectl get backings -o wide` gives the error."
      - alert: CrailWriteBackLagging
        expr: max by (namespace, crail_dev_cluster, backing) (crail_backing_dirty_age_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A change in {{ $labels.namespace }}/{{ $labels.backing }} has waited {{ $value | humanizeDuration }} for its bucket"
          description: "Only the store has it. `crail status` shows the directory's servers, errors and conflicts."
      - alert: CrailWriteBackConflicts
        expr: max by (namespace, crail_dev_cluster, backing) (crail_backing_conflicts) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} files of {{ $labels.namespace }}/{{ $labels.backing }} changed in both the store and the bucket"
          description: "They stay dirty until you choose a version. `crail status` names them."
      - alert: CrailMembersUnplaced
        expr: max by (kind, resource_namespace, resource) (crail_operator_unplaced_members) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} members of {{ $labels.resource_namespace }}/{{ $labels.resource }} fit on no node"
          description: "`kubectl get crail -o wide` counts the reasons."
      - alert: CrailResourceNotReady
        expr: max by (kind, resource_namespace, resource) (crail_operator_resource_ready) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.resource_namespace }}/{{ $labels.resource }} is not Ready"
          description: "`kubectl get crail -o wide` says why."
      - alert: CrailOperatorStopped
        expr: absent(rate(crail_operator_round_seconds_count[5m]) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of the Crail operator runs rounds
          description: Clusters go on serving, but lost pods are not replaced and node drains wait.
