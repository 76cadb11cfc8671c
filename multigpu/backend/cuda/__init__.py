"""The CUDA backend: the only code that imports CuPy. Importing this package alone does not."""
