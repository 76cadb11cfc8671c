"""Clusters, and the plans that spread work over them."""
