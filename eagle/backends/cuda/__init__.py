"""The GPU's fast path: whole rounds as CUDA graphs."""
