# A 100,000-parameter Qwen3 on a generated task whose lock-in is planted. Runs on a CPU; downloads nothing.
toy_task: runs/toy-task
output_dir: runs/quickstart
steps: 60
model:
  path: runs/toy-task/model
  dtype: float32
data:
  train: runs/toy-task/problems.jsonl
  instruction: ""
rollout:
  questions_per_step: 16
  max_response_tokens: 28
optimizer:
  lr: 1e-4
checkpoint:
  every: 20
