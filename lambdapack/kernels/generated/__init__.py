"""Run-time support for the kernels that the compiler generates from expressions on tiles."""
