# A real pretrained model that learns word problems on a CPU. It was tuned on MAWPS: see docs/learning.md.
# This is not the paper's PPPO, which learns little from answers of 20 tokens. Each departure is marked.
output_dir: runs/smollm2-135m
steps: 24
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16
  micro_batch_tokens: 2048
  head_chunk_tokens: 256
  recompute: true  # the same gradients, in less memory
data:
  train: openai/gsm8k  # much harder for this model than MAWPS; give data.train=FILE
  # Asked to reason step by step, this model nearly always runs into the cap, and so earns no reward.
  instruction: Answer in one short sentence.
algorithm:
  name: pppo
  outputs: 8
  continuations: 1  # departure: the paper's G is 8
  budget: 0.8  # departure: continuations go first to the questions whose outputs disagree
  suffix_weight: 1  # departure: the rest of each output is trained too, on its own grade
  prefix:
    start: 0.5  # departure: the paper's η rises from 0.15 to 0.35
rollout:
  questions_per_step: 20
  max_response_tokens: 24  # room for one equation; with 32, one run drifted into restating the question
  temperature: 0.6
  embedded:
    kv_gib: 1
optimizer:
  lr: 3e-5  # 1e-4 ruins the model within 20 steps
  decay: linear
  min_lr: 1.5e-5
  betas: [0.7, 0.99]
validation:
  every: 12
checkpoint:
  every: 12
  keep: 1
