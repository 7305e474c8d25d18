"""From layers' NumPy references to a list of kernel calls.

trace (tensor, operations) -> nodes -> fusion -> schedule -> lowering -> arena -> executable
"""
