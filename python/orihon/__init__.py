"""Orihon runs and serves language models. `orihon.ray` runs it on a Ray cluster."""
