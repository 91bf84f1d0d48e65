"""The CPU back end: LLVM IR as text, compiled and loaded through llvmlite."""
