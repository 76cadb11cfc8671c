"""Exact linear algebra over the integers."""
