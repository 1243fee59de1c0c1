"""A tensor as a few hundred numbers that can be merged. Nothing here imports a framework."""
