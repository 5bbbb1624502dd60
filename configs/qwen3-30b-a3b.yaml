# An MoE model on 4 nodes of 8 H100s. The trainer replays the engine's routing, and importance weights
# correct for the difference that remains.
output_dir: runs/qwen3-30b-a3b
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
algorithm:
  importance_cap: 2
rollout:
  engine: sglang
  sglang:
    tensor_parallel: 4
parallel:
  tensor: 4
  data: 8
  expert: 8
