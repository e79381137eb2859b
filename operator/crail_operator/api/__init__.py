"""The custom resources as pydantic models, and the names that Kubernetes objects carry."""
