"""Errors, file I/O, random numbers, reductions, compilation and the plugin registry."""
