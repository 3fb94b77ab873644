"""The kernels of paged attention."""
