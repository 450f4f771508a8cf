"""Views of a log for people: the workbook, plots and console text."""
