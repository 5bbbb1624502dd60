# The paper's settings at a size that it did not train, on 4 nodes of 8 H100s.
output_dir: runs/qwen3-32b
model:
  path: Qwen/Qwen3-32B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
rollout:
  engine: sglang
  sglang:
    tensor_parallel: 4
parallel:
  tensor: 8
  data: 4
