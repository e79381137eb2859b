"""The Kubernetes objects that a resource stands for."""
