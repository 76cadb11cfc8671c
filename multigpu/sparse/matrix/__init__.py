"""The distributed sparse matrix: how it is stored, built and operated on."""
