"""Figures, tables and HTML reports, made from results and their `MetricSpec`s only."""
