"""Watching and measuring work. Widgets, pandas and Matplotlib are imported at their first use."""
