"""Eigenvalues, singular values, and the routines that are computed from them."""
