"""The one layer that talks to Kubernetes."""
