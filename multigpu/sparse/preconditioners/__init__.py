"""Preconditioners and sparse triangular solves, which are set up once and applied many times."""
