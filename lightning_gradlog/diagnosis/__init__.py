"""Rules over plain numbers that say what is wrong with a training run."""
