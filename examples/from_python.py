"""Train the toy model with two methods from a script, and compare them.

python from_python.py [STEPS]
"""

import sys

import pppo_megatron

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20

for method in ("pppo", "grpo"):
    settings = {
        "algorithm.name": method,
        "algorithm.outputs": 8,
        "steps": steps,
        "output_dir": f"runs/{method}",
    }
    result = pppo_megatron.train("quickstart", settings)
    before = result.metrics[0]["validation_accuracy"]
    after = result.metrics[-1]["validation_accuracy"]
    print(f"{method}: from {before:.1%} to {after:.1%}; the model is in {result.model_dir}")
