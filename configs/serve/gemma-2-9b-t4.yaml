# A 4-bit Gemma-2 9B on one Tesla T4 (16 GB):
#   vllm serve MODEL --config configs/serve/gemma-2-9b-t4.yaml
# quantdock picks float16, the overflow guard and Triton attention. These settings only share out
# memory: the weights take about 6 GB, and each token in the cache at most 336 KiB.
max-model-len: 4096
max-num-seqs: 16
max-num-batched-tokens: 2048
gpu-memory-utilization: 0.92
