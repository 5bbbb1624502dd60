"""One module for each subcommand: `add_arguments(parser)` and `run(arguments)`.

A module imports torch only inside `run`, after the settings are checked, so that help and refusals come at once.
"""
