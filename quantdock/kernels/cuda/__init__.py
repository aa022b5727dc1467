"""Our GPU kernel. It is compiled on first use by NVRTC, so it needs no CUDA toolkit."""

from quantdock.kernels.cuda.kernel import CudaKernel

KERNEL = CudaKernel("cuda", rounds=False)
EIGHT_BIT = CudaKernel("cuda-8bit", rounds=True)
