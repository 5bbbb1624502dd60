# The paper's settings at a size that it did not train, on 2 nodes of 8 H100s.
output_dir: runs/qwen3-14b
model:
  path: Qwen/Qwen3-14B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
rollout:
  engine: sglang
  sglang:
    tensor_parallel: 2
parallel:
  tensor: 4
  data: 4
