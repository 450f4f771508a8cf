"""The only code that reads live tensors."""
