"""A few eigenpairs or singular triplets, of sparse and dense operands."""
