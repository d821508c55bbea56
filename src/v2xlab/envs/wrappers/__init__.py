"""Gymnasium and PettingZoo wrappers of an `Environment`."""
