# quickstart with half the decoded tokens. This is not the paper's estimator.
extends: quickstart
output_dir: runs/quickstart-fast
algorithm:
  name: pppo
  budget: 0.495  # a little under half, as a continuation's length is only estimated
