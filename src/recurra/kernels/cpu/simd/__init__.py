"""Float32 vectors, their elementary functions and register tiles, for use inside Numba."""
