"""Evaluation of policies on common drops, and its statistics."""
