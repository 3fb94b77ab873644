"""The kernels of paged attention.

`kv_cache` stores keys and values, and `paged` attends over them. It uses the online softmax in `softmax`, and
the inner loops in `tiles`.
"""
