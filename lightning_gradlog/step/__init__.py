"""What is known of one optimizer step, and the seam on which signals add to it."""
