# Gemma-2 on Ampere or later, without the minutes that FlashInfer compiles for at its first start:
#   vllm serve MODEL --config configs/serve/gemma-2-quick-start.yaml
attention-backend: TRITON_ATTN
max-model-len: 8192
