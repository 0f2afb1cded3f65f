"""The CPU device: runs a plan with NumPy, in the planned arena and layouts."""
