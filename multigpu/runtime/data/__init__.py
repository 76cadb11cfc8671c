"""Moving arrays into and out of the workers, and the memory that they take there."""
