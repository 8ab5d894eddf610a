"""The parts of the GRPO family, as functions of plain tensors."""
