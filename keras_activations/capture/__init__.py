"""Which layers and steps are watched, and how their values are taken from the real step."""
