"""Convolutions on the CPU, a file for each method. Only `accelerate` uses them."""
