"""Against a real control plane, with Nodes that the tests make and no kubelet."""
