# qwen3-1.7b with half the decoded tokens. This is not the paper's estimator.
output_dir: runs/qwen3-1.7b-fast
model:
  path: Qwen/Qwen3-1.7B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
rollout:
  engine: sglang
parallel:
  data: 8
algorithm:
  budget: 0.495  # a little under half, as a continuation's length is only estimated
