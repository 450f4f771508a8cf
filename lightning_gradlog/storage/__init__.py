"""The files of a log: their format, writing them safely and reading them back."""
