"""The ways to compute a checked call, and the choice among them."""
