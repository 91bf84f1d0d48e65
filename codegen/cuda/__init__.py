"""The GPU back end: CUDA C as text, compiled to cubins by NVRTC."""
