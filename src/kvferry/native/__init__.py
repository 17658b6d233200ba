"""What kernels are built from: the compiler, machine instructions and libc."""
