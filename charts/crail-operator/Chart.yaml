apiVersion: v2
name: crail-operator
description: A shared store for Kubernetes jobs at the speed of memory and RDMA
type: application
version: 0.1.0
appVersion: 0.1.0
# The CRDs check quantities with CEL.
kubeVersion: ">=1.29.0-0"
