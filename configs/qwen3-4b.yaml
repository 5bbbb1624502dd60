# The paper's settings on one node of 8 H100s.
output_dir: runs/qwen3-4b
model:
  path: Qwen/Qwen3-4B
  recompute: true  # training is a small part of a step, and the baselines' whole outputs would not fit without
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
rollout:
  engine: sglang
parallel:
  data: 8
