# A small quantized model on a CPU, with a short start and a 2 GiB cache:
#   vllm serve MODEL --config configs/serve/cpu.yaml
enforce-eager: true
kv-cache-memory-bytes: 2147483648
max-model-len: 2048
max-num-seqs: 8
