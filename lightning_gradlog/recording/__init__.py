"""What happens in a step, and what leaves the process."""
