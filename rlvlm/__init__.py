"""GRPO for vision-language models."""
