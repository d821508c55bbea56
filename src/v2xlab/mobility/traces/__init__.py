"""Readers for recorded vehicle positions and building footprints. No module here imports JAX."""
