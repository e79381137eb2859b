"""`crail cp`: the places that it copies between, its plan, and the transfer."""
