"""The `cpu` target: fused kernels as LLVM IR for the host's vector width, run as one native call."""
