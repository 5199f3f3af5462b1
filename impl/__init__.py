"""What is measured: the optimizers and their kernels."""
