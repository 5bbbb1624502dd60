# Countdown with the reward in countdown.py. Run it from this folder. The set here only shows the layout.
extends: qwen3-0.6b
output_dir: runs/countdown
data:
  train: countdown.jsonl
  template: "Use each of {numbers} once, with + - * / and brackets, to make {target}."
  instruction: 'End with a line "Answer: EXPRESSION".'
grading:
  verifier: countdown.py:reward
rollout:
  max_response_tokens: 2048
