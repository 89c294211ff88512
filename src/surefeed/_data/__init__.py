"""Datasets, samplers and containers that work under torch's loader too."""
