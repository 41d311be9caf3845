"""Registers operators with torch, and binds their kernels."""
