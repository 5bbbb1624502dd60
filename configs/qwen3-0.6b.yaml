# The paper's settings on one GPU, with the embedded engine.
output_dir: runs/qwen3-0.6b
model:
  path: Qwen/Qwen3-0.6B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
parallel:
  data: 1
