"""SINR, spectral efficiency and outage."""
