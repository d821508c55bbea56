"""Validated settings and the presets. Nothing here imports JAX."""
