"""What the views show, as plain tables."""
