"""Lowers PyTorch's functions to the IR."""
