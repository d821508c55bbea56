"""The papers' studies, and their claims as checks on the results."""
