"""Kernels, written in Python and compiled by LLVM when they are first needed.

A kernel is a small record of what it is specialised on, with an `emit` method. Sizes, strides
and addresses arrive at run time, so one kernel serves many layers and every image size.
"""
