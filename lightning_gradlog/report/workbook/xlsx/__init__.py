"""Writing .xlsx files, with no knowledge of logs. openpyxl makes all of a file but its rows."""
