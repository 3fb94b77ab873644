"""The kernels. Each is a Python function that emits its code into a `Kernel`, for the model's exact sizes.

A kernel's signature declares its arguments, and `call.Call` checks them. Its docstring gives their shapes,
what one job is, and the loops of a job from the outermost in.

The same-answer promise rests on one rule: an output is summed in an order that depends on nothing but the
model and the token's position. So a SIMD lane is one output, and tiles only choose which outputs are computed
side by side.
"""
