"""Summaries to findings. Nothing here imports a framework."""
