"""A small streaming writer of .xlsx files, which knows nothing about logs.

The workbook is rewritten while training waits. General libraries build an object for every cell and
every chart element; writing the XML directly is what keeps a flush short.
"""
