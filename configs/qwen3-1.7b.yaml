# The paper's settings on one node of 8 H100s.
output_dir: runs/qwen3-1.7b
model:
  path: Qwen/Qwen3-1.7B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
rollout:
  engine: sglang
parallel:
  data: 8
