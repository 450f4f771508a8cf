"""How a log is drawn: in a workbook, a plot or the terminal."""
