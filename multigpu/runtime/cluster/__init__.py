"""Starting a cluster, connecting to one, and the plugin that gives each worker its backend."""
