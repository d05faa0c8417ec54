"""`accelerate`: rewrites a model's forward to use the fused kernels and channels-last."""
