# quickstart with half the decoded tokens. This is not the paper's estimator.
toy_task: runs/toy-task
output_dir: runs/quickstart-fast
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
algorithm:
  budget: 0.495  # a little under half, as a continuation's length is only estimated
