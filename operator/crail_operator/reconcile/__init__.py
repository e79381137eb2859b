"""One serial round after another: observe, plan, apply."""
