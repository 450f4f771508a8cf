"""A log as an Excel workbook."""
