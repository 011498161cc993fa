"""Backends offer kernels, and binding picks among them once, at load."""
