# qwen3-1.7b with half the decoded tokens, and KV in FP8. This is not the paper's estimator, and FP8 is approximate.
extends: qwen3-1.7b
output_dir: runs/qwen3-1.7b-fast
rollout:
  kv_dtype: fp8  # which also turns on algorithm.importance_cap
algorithm:
  name: pppo
  budget: 0.495  # a little under half, as a continuation's length is only estimated
