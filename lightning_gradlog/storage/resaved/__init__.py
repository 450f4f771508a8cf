"""Reading a log's CSV files after a spreadsheet or an editor has saved them."""
