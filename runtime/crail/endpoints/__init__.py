"""Connections to DataNodes, over tcp, shm and rdma."""
