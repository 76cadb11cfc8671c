"""The distributed matrix: who owns which tile, where tiles are stored, and how they move."""
