"""RDMA through pyverbs and rdma_cm. Importing these modules does not import pyverbs."""
