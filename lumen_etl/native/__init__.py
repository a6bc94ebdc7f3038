"""Support for the compiled fast path: Numba kernels over raw memory, and their bridge to Polars."""
