# The resolved settings of a pppo run. Run folder format 1.
model:
  path: model
  dtype: float32
  recompute: false
  micro_batch_tokens: 8192
  head_chunk_tokens: 1024
  transformer_engine: true
  fp8: false
data:
  split: null
  config: null
  question_column: null
  answer_column: null
  answer_type: math
  instruction: ''
  thinking: true
  max_prompt_tokens: 2048
  train: problems.jsonl
output_dir: run
steps: 2
seed: 0
deadline: null
toy_task: null
algorithm:
  name: pppo
  outputs: 4
  continuations: 2
  budget: 1.0
  prefix:
    start: 0.35
    end: 0.35
    increment: 0.05
    patience: 3
  clip_low: 0.2
  clip_high: 0.28
  updates: 1
  importance_cap: null
  kl: 0.0
  suffix_weight: 0.0
  sampling_rounds: 10
  overlong_share: 0.2
  forking_share: 0.2
rollout:
  engine: embedded
  questions_per_step: 3
  max_response_tokens: 24
  temperature: 1.0
  max_log_prob_gap: 0.1
  embedded:
    kv_gib: null
    max_rows: 512
  sglang:
    placement: colocated
    servers: null
    tensor_parallel: 1
    nodes: 0
    urls: []
    sync: auto
    bucket_megabytes: 512.0
    requests_per_server: 512
    shared_reads: false
    python: null
    flags: []
    start_seconds: 1200.0
    hang_seconds: 300.0
    retries: 3
grading:
  verifier: verifier.py:check
  workers: 2
  time_limit_seconds: 1.5
  memory_limit_mb: 1024
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  max_grad_norm: 1.0
validation:
  size: 512
  every: 2
  samples: 4
  temperature: 0.6
  top_p: 0.95
  top_k: 20
evaluation:
  benchmarks:
  - benchmark.jsonl
  every: 2
  samples: 4
  questions: null
  max_response_tokens: 24
  short_cap: 10240
  temperature: 0.6
  top_p: 0.95
  top_k: 20
  batch_samples: 1024
parallel:
  tensor: 1
  pipeline: 1
  data: null
  expert: 1
checkpoint:
  every: 10
  keep: 2
logging:
  tensorboard: false
  wandb_project: null
