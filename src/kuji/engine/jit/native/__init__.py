"""Machine code, by Numba. All use of Numba and of its private APIs is in this package."""
