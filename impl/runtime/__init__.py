"""What runs generated code: the C compiler and threads, the kernel cache, and Triton."""
