"""The `Environment` and `Metric` protocols, the two tasks, and their wrappers."""
