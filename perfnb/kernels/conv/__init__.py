"""The weight gradient of a convolution, on the CPU. Only `accelerate` uses it."""
