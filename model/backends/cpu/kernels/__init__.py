"""Each function here emits one kernel, given a `Kernel` to build and the model's sizes as constants.

The same-answer promise rests on one rule: an output is summed in an order that depends on nothing but the
model and the token's position. So a SIMD lane is one output, and tiles only choose which outputs are computed
side by side.
"""
