"""A few eigenpairs or singular triplets of anything that can multiply a block of vectors."""
