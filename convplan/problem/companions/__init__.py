"""The layers beside a convolution. Each file has a descriptor and the operation that it stands for."""
