"""Platforms: where tensors live."""
