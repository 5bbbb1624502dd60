# qwen3-4b with half the decoded tokens. This is not the paper's estimator.
output_dir: runs/qwen3-4b-fast
model:
  path: Qwen/Qwen3-4B
  recompute: true  # training is a small part of a step, and the baselines' whole outputs would not fit without
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
rollout:
  engine: sglang
parallel:
  data: 8
algorithm:
  budget: 0.495  # a little under half, as a continuation's length is only estimated
