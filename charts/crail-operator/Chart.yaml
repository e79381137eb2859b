apiVersion: v2
name: crail-operator
description: A shared store for Kubernetes jobs at the speed of memory and RDMA
type: application
version: 0.2.0
appVersion: 0.2.0
# The chart has a ValidatingAdmissionPolicy.
kubeVersion: ">=1.30.0-0"
