"""The fused CPU kernel. Needs Numba, which the `fast` extra installs."""
