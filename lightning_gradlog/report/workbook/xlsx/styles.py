"""How cells look."""

from typing import Any, NamedTuple

from .markup import SCHEMAS, SPREADSHEET, escape

_FIRST_CUSTOM_FORMAT = 164


class Style(NamedTuple):
    """The look of a cell. Colours are RRGGBB, `number` is a number format, and `rule` a line below."""

    number: str = "General"
    size: int = 11
    bold: bool = False
    color: str = "000000"
    fill: str | None = None
    rule: str | None = None
    align: str = "general"
    wrap: bool = False
    indent: int = 0


class Numbering(dict[Any, int]):
    """A dict that gives each new key the next number, as a workbook refers to its styles and texts."""

    def __missing__(self, key: object) -> int:
        self[key] = number = len(self)
        return number


def stylesheet(styles: list[Style]) -> str:
    formats, fonts, fills, borders = Numbering(), Numbering(), Numbering(), Numbering()
    # Excel reserves the first two fills.
    fills.update({_fill(None): 0, '<fill><patternFill patternType="gray125"/></fill>': 1})
    records = []
    for style in styles:
        number = 0 if style.number == "General" else _FIRST_CUSTOM_FORMAT + formats[style.number]
        records.append(
            f'<xf numFmtId="{number}" fontId="{fonts[_font(style)]}" fillId="{fills[_fill(style.fill)]}" '
            f'borderId="{borders[_border(style.rule)]}" xfId="0" applyNumberFormat="1" applyFont="1" '
            f'applyFill="1" applyBorder="1" applyAlignment="1"><alignment horizontal="{style.align}" '
            f'vertical="center" wrapText="{style.wrap:d}" indent="{style.indent}"/></xf>'
        )
    codes = [
        f'<numFmt numFmtId="{_FIRST_CUSTOM_FORMAT + place}" formatCode="{escape(code)}"/>'
        for code, place in formats.items()
    ]
    groups = {
        "numFmts": codes,
        "fonts": list(fonts),
        "fills": list(fills),
        "borders": list(borders),
        "cellStyleXfs": ['<xf numFmtId="0" fontId="0" fillId="0" borderId="0"/>'],
        "cellXfs": records,
        "cellStyles": ['<cellStyle name="Normal" xfId="0" builtinId="0"/>'],
    }
    body = "".join(f'<{tag} count="{len(xml)}">{"".join(xml)}</{tag}>' for tag, xml in groups.items() if xml)
    return f'<styleSheet xmlns="{SPREADSHEET}">{body}</styleSheet>'


def office_theme() -> str:
    """No cell here refers to it. It gives Excel's usual colours to the charts that a reader adds."""
    colors = {"dk1": "000000", "lt1": "FFFFFF", "dk2": "44546A", "lt2": "E7E6E6"}
    accents = ["4472C4", "ED7D31", "A5A5A5", "FFC000", "5B9BD5", "70AD47"]
    colors |= {f"accent{number}": color for number, color in enumerate(accents, 1)}
    colors |= {"hlink": "0563C1", "folHlink": "954F72"}
    scheme = "".join(f'<a:{role}><a:srgbClr val="{color}"/></a:{role}>' for role, color in colors.items())
    font = '<a:latin typeface="Calibri"/><a:ea typeface=""/><a:cs typeface=""/>'
    fill = '<a:solidFill><a:schemeClr val="phClr"/></a:solidFill>'
    line, effect = f'<a:ln w="9525">{fill}</a:ln>', "<a:effectStyle><a:effectLst/></a:effectStyle>"
    return (
        f'<a:theme xmlns:a="{SCHEMAS}/drawingml/2006/main" name="Plain"><a:themeElements>'
        f'<a:clrScheme name="Plain">{scheme}</a:clrScheme><a:fontScheme name="Plain">'
        f"<a:majorFont>{font}</a:majorFont><a:minorFont>{font}</a:minorFont></a:fontScheme>"
        f'<a:fmtScheme name="Plain"><a:fillStyleLst>{fill * 3}</a:fillStyleLst>'
        f"<a:lnStyleLst>{line * 3}</a:lnStyleLst><a:effectStyleLst>{effect * 3}</a:effectStyleLst>"
        f"<a:bgFillStyleLst>{fill * 3}</a:bgFillStyleLst></a:fmtScheme></a:themeElements></a:theme>"
    )


def _font(style: Style) -> str:
    return (
        f'<font>{"<b/>" * style.bold}<sz val="{style.size}"/><color rgb="FF{style.color}"/>'
        '<name val="Calibri"/><family val="2"/></font>'
    )


def _fill(color: str | None) -> str:
    if color is None:
        return '<fill><patternFill patternType="none"/></fill>'
    return f'<fill><patternFill patternType="solid"><fgColor rgb="FF{color}"/></patternFill></fill>'


def _border(color: str | None) -> str:
    bottom = f'<bottom style="thin"><color rgb="FF{color}"/></bottom>' if color else "<bottom/>"
    return f"<border><left/><right/><top/>{bottom}<diagonal/></border>"
