"""The sidelink: every vehicle broadcasts periodic packets."""
