"""The Kubernetes operator for Crail clusters."""
