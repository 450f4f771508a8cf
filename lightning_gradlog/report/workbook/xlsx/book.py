"""A workbook: openpyxl writes it with empty sheets and charts, and the numbers are streamed into those."""

import io
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Alignment, Border, Font, PatternFill, Side
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.page import PageMargins
from openpyxl.xml.constants import (
    ARC_CONTENT_TYPES,
    ARC_SHARED_STRINGS,
    ARC_STYLE,
    ARC_WORKBOOK_RELS,
    REL_NS,
    SHARED_STRINGS,
)

from ....notices import ProgressBar
from .rows import RowWriter, with_chart_data
from .sheet import Sheet, Style, address

_LONGEST_NAME = 31
_DECLARING_STRINGS = {
    ARC_CONTENT_TYPES: f'<Override PartName="/{ARC_SHARED_STRINGS}" ContentType="{SHARED_STRINGS}"/>',
    ARC_WORKBOOK_RELS: f'<Relationship Id="sst" Type="{REL_NS}/sharedStrings" Target="sharedStrings.xml"/>',
}
_NO_ROWS = re.compile(r"<sheetData\s*/>|<sheetData></sheetData>")


def write_book(file: BinaryIO, sheets: Iterable[Sheet]) -> None:
    """The first sheet is the one that opens."""
    book, sheets = Workbook(), list(sheets)
    book.remove(book.worksheets[0])
    book.views[0].tabRatio, book.properties.creator = 800, "lightning-gradlog"
    pages = [_empty_page(book, sheet) for sheet in sheets]
    styles = dict.fromkeys(style for sheet in sheets for style in sheet.styles)
    style_numbers = {style: _registered(style, pages[0]) for style in styles}
    empty = io.BytesIO()
    book.save(empty)
    by_path = {page.path.lstrip("/"): sheet for page, sheet in zip(pages, sheets, strict=True)}
    charted = {chart.path.lstrip("/"): sheet for sheet in sheets for chart in sheet.charts}
    cells = sum(sheet.numbers.values.size for sheet in sheets if sheet.numbers)
    with (
        ZipFile(empty) as source,
        ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive,
        ProgressBar("gradlog: writing the workbook", " cells", cells) as bar,
    ):
        writer = RowWriter(style_numbers, bar.update)
        for path in source.namelist():
            if path in by_path:
                _fill(archive, path, source.read(path).decode(), by_path[path], writer)
            elif path in charted:
                archive.writestr(path, with_chart_data(source.read(path).decode(), charted[path]))
            elif path != ARC_SHARED_STRINGS:
                archive.writestr(path, _completed(path, source.read(path)))
        archive.writestr(ARC_SHARED_STRINGS, writer.shared_strings())


def legal_name(wanted: str, taken: Iterable[str]) -> str:
    """The nearest sheet name that Excel accepts: short, without some signs, and unique in any case."""
    used = {name.casefold() for name in taken} | {"history"}
    base = re.sub(r"[\\/?*\[\]:\x00-\x1f\ud800-\udfff\ufffe-\U0010ffff]", "_", wanted)
    name, copy = base[:_LONGEST_NAME].strip("' ") or "Sheet", 1
    while name.casefold() in used:
        copy += 1
        name = base[: _LONGEST_NAME - len(f" ({copy})")].strip("' ") + f" ({copy})"
    return name


def _empty_page(book: Workbook, sheet: Sheet) -> Any:
    page = book.create_sheet(legal_name(sheet.name, book.sheetnames))
    page.freeze_panes = address(*sheet.frozen)
    page.sheet_view.showGridLines, page.sheet_view.tabSelected = not sheet.page, len(book.sheetnames) == 1
    page.page_margins = PageMargins(0.4, 0.4, 0.4, 0.4, 0.2, 0.2)
    if sheet.page:
        page.sheet_properties.pageSetUpPr.fitToPage = True
        page.page_setup.orientation, page.page_setup.fitToHeight = "landscape", 0
    done = 0
    for width, same in groupby(sheet.widths):
        columns = page.column_dimensions[get_column_letter(done + 1)]
        columns.min, columns.max = done + 1, done + len(list(same))
        done = columns.max
        columns.width, columns.hidden = width or 9, not width
    for row, first, last in sheet.merged:
        page.merged_cells.add(f"{address(row, first)}:{address(row, last)}")
    for chart in sheet.charts:
        page.add_chart(chart)
    return page


def _registered(style: Style, page: Any) -> int:
    """The workbook's number for this style."""
    cell: Any = WriteOnlyCell(page)
    cell.number_format = style.number
    cell.font = Font(name="Calibri", family=2, size=style.size, bold=style.bold, color=f"FF{style.color}")
    cell.alignment = Alignment(style.align, "center", wrap_text=style.wrap, indent=style.indent)
    if style.fill:
        cell.fill = PatternFill("solid", f"FF{style.fill}")
    if style.rule:
        cell.border = Border(bottom=Side("thin", f"FF{style.rule}"))
    return int(cell.style_id)


def _completed(path: str, xml: bytes) -> bytes:
    """openpyxl may declare no shared strings, and orders a font's properties in a way that audits refuse."""
    if path == ARC_STYLE:
        return re.sub(rb"(?<=<font>).*?(?=</font>)", lambda font: _in_standard_order(font[0]), xml)
    if path in _DECLARING_STRINGS and b"sharedStrings" not in xml:
        head, _, closing = xml.rpartition(b"</")
        return head + _DECLARING_STRINGS[path].encode() + b"</" + closing
    return xml


def _in_standard_order(properties: bytes) -> bytes:
    found = {match[1]: match[0] for match in re.finditer(rb"<(\w+)[^>]*/>", properties)}
    return b"".join(found.get(tag, b"") for tag in (b"b", b"sz", b"color", b"name", b"family", b"scheme"))


def _fill(archive: ZipFile, path: str, empty: str, sheet: Sheet, writer: RowWriter) -> None:
    head, tail = _NO_ROWS.split(empty)
    head = re.sub(r'(?<=<dimension ref=")[^"]*', sheet.extent, head)
    with archive.open(path, "w") as part:
        part.write(f"{head}<sheetData>".encode())
        for piece in writer.pieces(sheet):
            part.write(piece.encode())
        part.write(f"</sheetData>{tail}".encode())
