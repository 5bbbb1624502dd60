"""Before and around a run on GPUs: `pppo plan`, `pppo doctor` and `pppo launch`."""
