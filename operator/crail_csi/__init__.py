"""The CSI node plugin, which gives pods a directory of the store as a volume.

Only the plugin is privileged. Each mount is served by a process that belongs to the pod that uses
it: it has that pod's network, so it reaches what the pod reaches, and that pod's cgroup, so it is
paid for by the pod and outlasts the plugin. Pods of our own for the mounts would need the right to
create pods on every node, and would pass NetworkPolicies that the user's pod does not.
"""

DRIVER = "csi.crail.dev"
