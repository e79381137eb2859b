"""One-sided READ and WRITE against a DataNode's registered arena."""
