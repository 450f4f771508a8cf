"""Workbooks as other programs read them."""

import io

import openpyxl

from lightning_gradlog.report.workbook.write import write_workbook


def written(run, stats=("rms",)):
    file = io.BytesIO()
    write_workbook(run._contents, file, stats)
    file.seek(0)
    return file


def book_of(run, stats=("rms",)):
    return openpyxl.load_workbook(written(run, stats))


def values(sheet):
    return [list(row) for row in sheet.iter_rows(values_only=True)]


def words(sheet):
    return " ".join(cell for row in values(sheet) for cell in row if isinstance(cell, str))


def layer_rows(summary):
    """{name: {column title: cell}} of the first layer table. The heat map's cells are under `heat`."""
    rows = list(summary.iter_rows())
    start = next(place for place, row in enumerate(rows) if row[0].value == "Layer")
    titles = [cell.value for cell in rows[start]]
    titles = titles[: titles.index("Finding") + 1]
    table = {}
    for row in rows[start + 1 :]:
        if row[0].value is None:
            break
        table[row[0].value] = dict(zip(titles, row, strict=False)) | {"heat": row[len(titles) :][:40]}
    return table


def charts(summary):
    """{title: chart}."""
    return {chart.title.tx.rich.p[0].r[0].t: chart for chart in summary._charts}


def points(summary, chart):
    """{series name: {x: y}}, read from the cells that the chart refers to."""

    def cells(source):
        reference = getattr(source, "strRef", None) or source.numRef
        return [cell.value for (cell,) in summary[reference.f.partition("!")[2].replace("$", "")]]

    found = {}
    for series in chart.series:
        pairs = zip(cells(series.cat or series.xVal), cells(series.val or series.yVal), strict=True)
        found[series.tx.v] = {x: y for x, y in pairs if y is not None}
    return found
