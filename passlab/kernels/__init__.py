"""The implementations that a step can have, and CUDA source generation. No device is touched."""
