"""What turns kernels into one object file that a C program can link: a driver in IR, and a linker."""
