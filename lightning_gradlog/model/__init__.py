"""What a model holds, under which names and in which order."""
