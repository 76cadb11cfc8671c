"""Arithmetic on one device: one protocol, implemented for the CPU and for CUDA."""
