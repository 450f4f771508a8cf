"""The zip archive that holds sheets together as a workbook."""

import re
from collections.abc import Callable, Iterable
from typing import BinaryIO
from zipfile import ZIP64_LIMIT, ZIP_DEFLATED, ZipFile

from .charts import chart_xml, drawing_xml
from .markup import DECLARATION, RELATIONSHIPS, SCHEMAS, SPREADSHEET, escape, relationships
from .sheet import Sheet, SheetWriter
from .styles import office_theme, stylesheet

_LONGEST_NAME = 31
_MOST_BYTES_PER_CELL = 64
_OFFICE = "application/vnd.openxmlformats-officedocument"


def write_book(
    file: BinaryIO, sheets: Iterable[Sheet], progress: Callable[[int], object] | None = None
) -> None:
    """Write sheets one at a time; the first is the one that opens. `progress` gets counts of cells."""
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        book = _Book(archive, SheetWriter(progress))
        for sheet in sheets:
            book.add(sheet)
        book.finish()


def legal_name(wanted: str, taken: Iterable[str]) -> str:
    """The nearest sheet name that Excel accepts: short, without some signs, and unique in any case."""
    used = {name.casefold() for name in taken} | {"history"}
    base = re.sub(r"[\\/?*\[\]:\x00-\x1f\ud800-\udfff\ufffe-\U0010ffff]", "_", wanted)
    name, copy = base[:_LONGEST_NAME].strip("' ") or "Sheet", 1
    while name.casefold() in used:
        copy += 1
        name = base[: _LONGEST_NAME - len(f" ({copy})")].strip("' ") + f" ({copy})"
    return name


class _Book:
    def __init__(self, archive: ZipFile, writer: SheetWriter) -> None:
        self._archive, self._writer = archive, writer
        self._names: list[str] = []
        self._types: dict[str, str] = {}

    def add(self, sheet: Sheet) -> None:
        self._names.append(legal_name(sheet.name, self._names))
        number, (height, width) = len(self._names), sheet.shape
        # Older spreadsheets refuse the 64-bit form of zip, so it is used only where it may be needed.
        huge = height * (width + 1) * _MOST_BYTES_PER_CELL > ZIP64_LIMIT
        path = f"xl/worksheets/sheet{number}.xml"
        self._types[path] = "spreadsheetml.worksheet"
        with self._archive.open(path, "w", force_zip64=huge) as part:
            part.write(DECLARATION.encode())
            for piece in self._writer.pieces(sheet, selected=number == 1):
                part.write(piece.encode())
        if sheet.charts:
            self._add_charts(sheet, number)

    def _add_charts(self, sheet: Sheet, number: int) -> None:
        links = []
        for place, chart in enumerate(sheet.charts, 1):
            path = f"charts/chart{number}_{place}.xml"
            self._put(f"xl/{path}", chart_xml(chart, self._names[-1]), "drawingml.chart")
            links.append(("chart", f"../{path}"))
        drawing = f"drawings/drawing{number}.xml"
        self._put(f"xl/{drawing}", drawing_xml(sheet.charts), "drawing")
        self._put(f"xl/drawings/_rels/drawing{number}.xml.rels", relationships(links))
        self._put(
            f"xl/worksheets/_rels/sheet{number}.xml.rels", relationships([("drawing", f"../{drawing}")])
        )

    def finish(self) -> None:
        texts = "".join(f'<si><t xml:space="preserve">{escape(text)}</t></si>' for text in self._writer.texts)
        self._put(
            "xl/sharedStrings.xml", f'<sst xmlns="{SPREADSHEET}">{texts}</sst>', "spreadsheetml.sharedStrings"
        )
        self._put("xl/styles.xml", stylesheet(list(self._writer.styles)), "spreadsheetml.styles")
        self._put("xl/theme/theme1.xml", office_theme(), "theme")
        self._put("xl/workbook.xml", self._contents(), "spreadsheetml.sheet.main")
        links = [("worksheet", f"worksheets/sheet{n}.xml") for n in range(1, len(self._names) + 1)]
        links += [
            ("styles", "styles.xml"),
            ("sharedStrings", "sharedStrings.xml"),
            ("theme", "theme/theme1.xml"),
        ]
        self._put("xl/_rels/workbook.xml.rels", relationships(links))
        self._put("_rels/.rels", relationships([("officeDocument", "xl/workbook.xml")]))
        self._put("[Content_Types].xml", self._content_types())

    def _contents(self) -> str:
        sheets = "".join(
            f'<sheet name="{escape(name)}" sheetId="{number}" r:id="rId{number}"/>'
            for number, name in enumerate(self._names, 1)
        )
        return (
            f'<workbook xmlns="{SPREADSHEET}" xmlns:r="{RELATIONSHIPS}"><bookViews>'
            '<workbookView windowWidth="28000" windowHeight="16000" tabRatio="800" activeTab="0"/>'
            f"</bookViews><sheets>{sheets}</sheets></workbook>"
        )

    def _content_types(self) -> str:
        parts = "".join(
            f'<Override PartName="/{path}" ContentType="{_OFFICE}.{kind}+xml"/>'
            for path, kind in self._types.items()
        )
        return (
            f'<Types xmlns="{SCHEMAS}/package/2006/content-types">'
            '<Default Extension="rels" '
            'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
            f'<Default Extension="xml" ContentType="application/xml"/>{parts}</Types>'
        )

    def _put(self, path: str, xml: str, kind: str | None = None) -> None:
        if kind:
            self._types[path] = kind
        with self._archive.open(path, "w") as part:
            part.write((DECLARATION + xml).encode())
