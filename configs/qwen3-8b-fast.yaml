# qwen3-8b with half the decoded tokens. This is not the paper's estimator.
output_dir: runs/qwen3-8b-fast
model:
  path: Qwen/Qwen3-8B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
rollout:
  engine: sglang
parallel:
  tensor: 2
  data: 4
algorithm:
  budget: 0.495  # a little under half, as a continuation's length is only estimated
