"""The kernels of paged attention.

`kv_cache` stores keys and values, and `paged` attends over them. It uses the online softmax in `softmax`, and
the matrix products in `float_products` (whose inner loops are in `tiles`) or in `int8_products`.
"""
