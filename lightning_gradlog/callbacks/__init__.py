"""The only code that knows Lightning."""
