"""Our GPU kernel. It is compiled on first use by NVRTC, so it needs no CUDA toolkit."""

from quantdock.kernels.cuda.linear.kernel import CudaKernel

KERNEL = CudaKernel()
