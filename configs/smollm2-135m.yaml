# A real pretrained model on a CPU. It solves a GSM8K problem now and then, which is enough for a gradient.
output_dir: runs/smollm2-135m
steps: 5
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32  # many CPUs have no fast bfloat16
  micro_batch_tokens: 1024
  head_chunk_tokens: 256
data:
  train: openai/gsm8k
  # Asked to reason step by step, this model nearly always runs into the cap, and so earns no reward.
  instruction: Answer in one short sentence.
rollout:
  questions_per_step: 8  # with fewer, some steps have no right answer, and so no gradient
  max_response_tokens: 96
validation:
  size: 0
