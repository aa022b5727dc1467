# A 4-bit Gemma-2 27B (about 16 GB of weights) across two Tesla T4s:
#   vllm serve MODEL --config configs/serve/gemma-2-27b-two-t4.yaml
tensor-parallel-size: 2
max-model-len: 4096
max-num-seqs: 16
max-num-batched-tokens: 2048
gpu-memory-utilization: 0.92
