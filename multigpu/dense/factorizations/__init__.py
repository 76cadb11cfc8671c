"""Cholesky, LU, QR and LDL, and the factors that callers keep."""
