# @package _global_
# The task of recipe=zoom, played by an agent that calls the model with the openai client.
# Runs on two CPU cores, from a checkout.
defaults:
  - zoom
  - _self_

env:
  factory: null
  agent: examples/label_agent.py:solve
