"""Names as spreadsheets and legacy code pages leave them, put back as they were logged."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from ...notices import LogError, listed, warn
from ...schema import escape_name, unescape_name

_CODE_PAGES = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("gb18030", "cp932", "cp949", "cp950", "mac_roman", "cp850", "cp437", "cp866"),
)
_EAST_ASIAN = {"CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "HANGUL"}
_SAVE_AS_UTF8 = 'Open it where it was saved, and save it as "CSV UTF-8".'


def restore_names(cells: list[str], parameters: Iterable[str], path: str) -> list[str]:
    """The names that these distinct cells stand for.

    Args:
        cells: Read as UTF-8, with any other bytes kept as surrogates.
        parameters: The names in the log's JSON file, which settle what the cells alone cannot.
    """
    known = {name[: dot.start()] for name in parameters for dot in re.finditer(r"\.|$", name)}
    if any(re.search("[\udc80-\udcff]", cell) for cell in cells):
        cells = _decode([cell.encode(errors="surrogateescape") for cell in cells], known, path)
    originals = defaultdict(set)
    for name in known:
        for form in _damaged_forms(name):
            originals[form].add(name)
    names = []
    for cell in cells:
        name = unescape_name(cell.strip())
        candidates = sorted(originals.get(cell.strip(), [name])) if name not in known else [name]
        if len(candidates) > 1:
            raise LogError(
                f"{path} has the name {cell!r}, which has lost letters and could be any of "
                f'{listed(candidates)}. Restore the file from a copy, and save it only as "CSV UTF-8".'
            )
        names += candidates
    if lost := [name for name in names if re.search(r"\?\?|\ufffd|^#.+\?$", name) and name not in known]:
        warn(f'{path} has lost letters from {listed(lost)}. Keep the original, and save as "CSV UTF-8".')
    return names


def _damaged_forms(name: str) -> list[str]:
    """The name without its apostrophe, without the letters that a code page lacks, and decoded wrongly."""
    cell = escape_name(name)
    forms = [cell.removeprefix("'").strip()]
    if not cell.isascii():
        forms += [cell.encode(page, "replace").decode(page) for page in ("ascii", *_CODE_PAGES)]
        forms.append(cell.encode(errors="replace").decode("cp1252", "replace"))
    return forms


def _decode(cells: list[bytes], known: set[str], path: str) -> list[str]:
    """Decode by the code page that gives known names, else by the only one that gives words at all."""
    readings: dict[tuple[str, ...], str] = {}
    for page in _CODE_PAGES:
        with suppress(UnicodeDecodeError):
            readings.setdefault(tuple(cell.decode(page) for cell in cells), page)
    known_words = _foreign_words(known)
    matches = {names: len(_foreign_words(names) & known_words) for names in readings}
    most = max(matches.values())
    best = [names for names in readings if matches[names] == most]
    likely = [names for names in best if all(map(_is_word, _foreign_words(names) - known_words))]
    for candidates in (best, likely):
        if len(candidates) == 1:
            return list(candidates[0])
    choices = (likely if likely else best)[:3]
    differing = next(forms for forms in zip(*choices, strict=True) if len(set(forms)) > 1)
    options = " or ".join(f"{name!r} ({readings[c]})" for name, c in zip(differing, choices, strict=True))
    raise LogError(f"{path} is not in UTF-8, and one of its names could be {options}. {_SAVE_AS_UTF8}")


def _foreign_words(names: Iterable[str]) -> set[str]:
    words = (word for name in names for word in re.findall(r"[A-Za-z\x80-\U0010ffff]+", name))
    return {word for word in words if not word.isascii()}


def _is_word(word: str) -> bool:
    """Whether someone could have written this. The wrong code page mixes scripts, cases and symbols."""
    if not all(unicodedata.category(letter) in ("Lu", "Ll", "Lo", "Lm", "Mn") for letter in word):
        return False
    scripts = {unicodedata.name(letter, "?").split()[0] for letter in word}
    if scripts & _EAST_ASIAN:
        return scripts <= _EAST_ASIAN | {"LATIN"} and not re.search("[A-Za-z][^A-Za-z]+[A-Za-z]", word)
    accents = "".join(letter for letter in word[1:] if not letter.isascii())
    if accents != accents.lower() and not word.isupper():
        return False
    if scripts == {"LATIN"}:
        return not re.search("[^A-Za-z]{4}", word)
    return len(scripts) == 1 and scripts <= {"CYRILLIC", "GREEK", "HEBREW", "ARABIC", "THAI"}
