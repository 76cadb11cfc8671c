"""Factorizations of one matrix, as block columns spread over the workers."""
