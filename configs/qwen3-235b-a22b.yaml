# An MoE model on 32 nodes of 8 H100s. The trainer replays the engine's routing, and importance weights
# correct for the difference that remains.
output_dir: runs/qwen3-235b-a22b
model:
  path: Qwen/Qwen3-235B-A22B
  recompute: true
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
algorithm:
  importance_cap: 2
rollout:
  engine: sglang
  sglang:
    tensor_parallel: 8
parallel:
  tensor: 4
  pipeline: 16
  data: 4
  expert: 16
