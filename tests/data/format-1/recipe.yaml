output_dir: run
steps: 2
model: {path: model, dtype: float32}
data: {train: problems.jsonl, instruction: ""}
grading: {verifier: "verifier.py:check"}
algorithm: {outputs: 4, continuations: 2, prefix: {start: 0.35}}
rollout: {questions_per_step: 3, max_response_tokens: 24}
optimizer: {lr: 1e-2}
validation: {every: 2}
evaluation: {benchmarks: [benchmark.jsonl], every: 2, samples: 4, max_response_tokens: 24}
logging: {tensorboard: false}
