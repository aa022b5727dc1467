# A 4-bit Gemma-3 of up to 12B on one Tesla T4 (16 GB), for text only:
#   vllm serve MODEL --config configs/serve/gemma-3-t4.yaml
language-model-only: true
max-model-len: 8192
max-num-seqs: 16
max-num-batched-tokens: 2048
gpu-memory-utilization: 0.92
