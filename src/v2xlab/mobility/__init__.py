"""Vehicle positions and motion: generated on a grid or a highway, or replayed from a trace."""
