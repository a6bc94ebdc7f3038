"""Finds the contracts that the selectors `--factory` and `--wasm` match."""
