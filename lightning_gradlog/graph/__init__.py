"""The autograd graph: walking it and drawing it."""
