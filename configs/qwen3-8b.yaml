# The paper's settings on one node of 8 H100s.
output_dir: runs/qwen3-8b
model:
  path: Qwen/Qwen3-8B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
rollout:
  engine: sglang
parallel:
  tensor: 2
  data: 4
