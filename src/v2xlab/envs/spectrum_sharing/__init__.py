"""Spectrum sharing: V2V links choose a band and a power beside V2I uplinks."""
