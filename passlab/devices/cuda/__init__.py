"""The CUDA device: generated kernels, cuBLASLt and cuDNN, replayed as CUDA graphs."""
