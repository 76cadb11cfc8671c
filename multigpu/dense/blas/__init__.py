"""Sums, norms, products and triangular solves of distributed matrices."""
