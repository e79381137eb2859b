"""A shared store at the speed of memory and RDMA."""
