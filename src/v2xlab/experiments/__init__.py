"""`evaluate`, and the experiment runner on which `compare`, `sweep` and `reproduce` are built."""
