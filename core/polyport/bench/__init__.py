"""Benchmarks: whole workloads through `LLM.generate`, and single kernels."""
