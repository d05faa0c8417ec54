"""`accelerate`: finds the kernels' patterns in a model, and uses them where they win."""
