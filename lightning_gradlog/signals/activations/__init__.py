"""What passes through modules: inputs, outputs and the gradients of outputs."""
