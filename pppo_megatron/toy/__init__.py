"""A task and a model small enough to learn in a minute, made on the spot."""
