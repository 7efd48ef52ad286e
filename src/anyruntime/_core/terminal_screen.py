"""The screen of an xterm, as text. This module imports pyte, so it is loaded on first use.

No output can make the screen grow or raise, and the work for one control is bounded by its size.
Colours and other attributes are not kept.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import pyte
from pyte import charsets, modes
from pyte.screens import Char, Margins, wcwidth

from .terminal_parser import Control

_LONGEST_CELL = 8
_MOST_ANSWER_BYTES = 4096
_JOINERS = "\u200c\u200d"
_ASCII_CELLS = {chr(code): Char(chr(code)) for code in range(32, 127)}
_APPLICATION_CURSOR, _ORIGIN, _AUTOWRAP = 1, 6, 7
_ALTERNATE, _SAVED_CURSOR = (47, 1047, 1049), (1048, 1049)


class _SavedCursor(NamedTuple):
    x: int = 0
    y: int = 0
    charset: int = 0
    g0_charset: str = charsets.LAT1_MAP
    g1_charset: str = charsets.LAT1_MAP


class Screen(pyte.Screen):
    """Adds what programs expect of TERM=xterm to pyte's VT102, and mends where that differs."""

    margins: Margins
    _main: dict[int, Any] | None
    """The rows of the main screen, while the alternate one is shown."""

    def __init__(self, rows: int, columns: int) -> None:
        self.answers = bytearray()
        """What the program has asked for and is yet to be sent."""
        super().__init__(columns, rows)
        self.reset()

    @property
    def has_application_cursor(self) -> bool:
        return _APPLICATION_CURSOR << 5 in self.mode  # pyte shifts the private modes.

    def apply(self, part: str | Control) -> None:
        if isinstance(part, str):
            self.draw(part)
        elif action := _PLAIN.get(part.name):
            action(self)
        elif counted := _COUNTED.get(part.name):
            counted(self, part.numbers[0])
        elif part.name in ("[H", "[f"):
            self.cursor_position(*part.numbers[:2])
        elif part.name == "[r":
            top, bottom, *_ = *part.numbers, 0
            self.set_margins(top or 1, bottom or self.lines)
        elif part.name in ("[h", "[l", "[?h", "[?l"):
            for number in set(part.numbers):
                self._switch(number, is_private="?" in part.name, is_on=part.name[-1] == "h")
        elif part.name in ("(0", "(B", ")0", ")B"):
            self.define_charset(code=part.name[1], mode=part.name[0])
        elif (answer := self._answer(part)) and len(self.answers) < _MOST_ANSWER_BYTES:
            self.answers += f"\x1b[{answer}".encode()

    def text(self) -> str:
        """Return the rows, without the blanks at their ends or the empty ones at the bottom."""
        return "\n".join(map(self._row, range(self.lines))).rstrip("\n")

    def padded_to_cursor(self, text: str) -> str:
        """Give the result of `text` the blanks before the cursor back."""
        line, rows = self.buffer[self.cursor.y], text.split("\n")
        used = max((x + 1 for x in line if line[x].data != " "), default=0)
        rows += [""] * (self.cursor.y + 1 - len(rows))
        rows[self.cursor.y] += " " * (self.cursor.x - used)
        return "\n".join(rows).rstrip("\n")

    def _row(self, y: int) -> str:
        line = self.buffer[y]
        cells = [line[x].data for x in range(max(line, default=-1) + 1)]
        if "" in cells or not "".join(cells).isascii():
            # A wide character is followed by an empty cell. Half of one shows as a blank.
            is_wide = [bool(cell) and wcwidth(cell[0]) == 2 for cell in cells]
            for x, cell in enumerate(cells):
                lacks_right_half = is_wide[x] and cells[x + 1 : x + 2] != [""]
                if lacks_right_half or not (cell or (x and is_wide[x - 1])):
                    cells[x] = " "
        return "".join(cells).rstrip(" ")

    def _answer(self, query: Control) -> str | None:
        """No answer is itself a query, and none holds text that the program chose."""
        row = self.cursor.y + 1 - (self.margins.top if modes.DECOM in self.mode else 0)
        position = f"{max(row, 1)};{min(self.cursor.x + 1, self.columns)}R"
        match query:
            case ("[c", (0,)):
                return "?6c"
            case ("[>c", (0,)):
                return ">0;0;0c"
            case ("[n", (5,)):
                return "0n"
            case ("[n", (6,)):
                return position
            case ("[?n", (6,)):
                return f"?{position}"
            case ("[t", (18,)):
                return f"8;{self.lines};{self.columns}t"
        return None

    # Drawing.

    def draw(self, data: str) -> None:
        table = self.g1_charset if self.charset else self.g0_charset
        if data.isascii() and table is charsets.LAT1_MAP and modes.IRM not in self.mode:
            self._last_drawn = data[-1]
            data = self._draw_to_row_end(data)
        for character in data:
            if (width := wcwidth(character)) == 0:
                self._combine(character)
            elif 0 < width <= self.columns:
                if self.cursor.x + width > self.columns:
                    wraps = modes.DECAWM in self.mode
                    self.cursor.x = self.columns if wraps else self.columns - width
                super().draw(character)
                self._last_drawn = character

    def _draw_to_row_end(self, data: str) -> str:
        """Draw plain text many times as fast as pyte does, and return what did not fit."""
        x, room = self.cursor.x, self.columns - self.cursor.x
        self.buffer[self.cursor.y].update(enumerate(map(_ASCII_CELLS.__getitem__, data[:room]), x))
        self.cursor.x += min(len(data), room)
        return data[room:]

    def _combine(self, mark: str) -> None:
        """Add an accent to the last character. Others of no width may reorder text, so they go."""
        line, x = self.buffer[self.cursor.y], self.cursor.x - 1
        if x > 0 and not line[x].data:
            x -= 1
        is_mark = mark in _JOINERS or unicodedata.category(mark).startswith("M")
        if is_mark and x >= 0 and 0 < len(line[x].data) < _LONGEST_CELL:
            line[x] = Char(line[x].data + mark)

    def repeat(self, count: int) -> None:
        if self._last_drawn:
            self.draw(self._last_drawn * min(count or 1, self.columns))

    def insert_characters(self, count: int | None = None) -> None:
        super().insert_characters(count)
        self.buffer[self.cursor.y].pop(self.columns, None)  # pyte keeps one beyond the edge.

    def erase_in_line(self, how: int = 0, private: bool = False) -> None:
        if how <= 2:  # The cells are removed, as pyte's blanks would make each look slower.
            line, x = self.buffer[self.cursor.y], self.cursor.x
            erased = (range(x, self.columns), range(x + 1), range(self.columns))[how]
            for column in [column for column in line if column in erased]:
                del line[column]

    def erase_in_display(self, how: int = 0, *args: Any, **kwargs: Any) -> None:
        if how <= 2:  # 3 is for the scrollback.
            y = self.cursor.y
            for row in (range(y + 1, self.lines), range(y), range(self.lines))[how]:
                self.buffer.pop(row, None)
            self.erase_in_line(how)

    # Scrolling. When pyte deletes a row, it fails to move up one that was never drawn on.

    def scroll(self, count: int, top: int | None = None) -> None:
        """Move the rows from `top` to the bottom margin up, or down if `count` is negative."""
        rows = range(self.margins.top if top is None else top, self.margins.bottom + 1)
        taken = {y - count: self.buffer.pop(y) for y in rows if y in self.buffer}
        self.buffer.update({y: line for y, line in taken.items() if y in rows})

    def scroll_from_cursor(self, count: int) -> None:
        if self.margins.top <= self.cursor.y <= self.margins.bottom:
            self.scroll(count, self.cursor.y)
            self.carriage_return()

    # The cursor. A margin stops it only from the inside.

    def cursor_up(self, count: int | None = None) -> None:
        top = self.margins.top if self.cursor.y >= self.margins.top else 0
        self.cursor.y = max(self.cursor.y - (count or 1), top)
        self.ensure_hbounds()  # After a full row, it was waiting beyond the edge to wrap.

    def cursor_down(self, count: int | None = None) -> None:
        bottom = self.margins.bottom if self.cursor.y <= self.margins.bottom else self.lines - 1
        self.cursor.y = min(self.cursor.y + (count or 1), bottom)
        self.ensure_hbounds()

    def next_line(self) -> None:
        self.index()
        self.carriage_return()

    def tab_by(self, count: int) -> None:
        """Go forward by this many tab stops, or back if it is negative."""
        x, last = self.cursor.x, self.columns - 1
        if count > 0 and x > last:  # The next character still wraps.
            return
        stops = sorted(stop for stop in self.tabstops if (stop - x) * count > 0 and stop < last)
        stops = [*stops, last] if count > 0 else [*reversed(stops), 0]
        self.cursor.x = stops[min(abs(count), len(stops)) - 1]

    def save_cursor(self) -> None:
        """Each of the two screens has one place for it, where pyte has a stack with no limit."""
        self._saved[self._main is not None] = _SavedCursor(
            self.cursor.x, self.cursor.y, self.charset, self.g0_charset, self.g1_charset
        )

    def restore_cursor(self) -> None:
        x, y, self.charset, self.g0_charset, self.g1_charset = self._saved[self._main is not None]
        self.cursor.x, self.cursor.y = min(x, self.columns), min(y, self.lines - 1)

    # Modes and size.

    def _switch(self, mode: int, is_private: bool, is_on: bool) -> None:
        known = (_APPLICATION_CURSOR, _ORIGIN, _AUTOWRAP) if is_private else (modes.IRM, modes.LNM)
        if mode in known:
            (self.set_mode if is_on else self.reset_mode)(mode, private=is_private)
        elif is_private and is_on:
            if mode in _SAVED_CURSOR:
                self.save_cursor()
            if mode in _ALTERNATE and self._main is None:
                self._main = dict(self.buffer)
                self.buffer.clear()
        elif is_private:
            if mode in _ALTERNATE and self._main is not None:
                self.buffer.clear()
                self.buffer.update(self._main)
                self._main = None
            if mode in _SAVED_CURSOR:
                self.restore_cursor()

    def reset(self) -> None:
        super().reset()
        self._main = None
        self._saved = [_SavedCursor(), _SavedCursor()]
        """That of the main screen, then that of the alternate one."""
        self._last_drawn = ""
        self.reset_modes()

    def reset_modes(self) -> None:
        self.mode = {modes.DECAWM}
        self.margins = Margins(0, self.lines - 1)
        self.charset, self.g0_charset, self.g1_charset = 0, charsets.LAT1_MAP, charsets.LAT1_MAP

    def set_size(self, rows: int, columns: int) -> None:
        """Rows go from the top only as far as the cursor needs. Text is cut, not wrapped anew."""
        if (rows, columns) == (self.lines, self.columns):
            return
        self.cursor.y = _crop(self.buffer, self.cursor.y, rows, columns)
        self.cursor.x = min(self.cursor.x, columns - 1)
        if self._main is not None:
            saved = self._saved[0]
            self._saved[0] = saved._replace(y=_crop(self._main, saved.y, rows, columns))
        self.tabstops |= {x for x in range(self.columns, columns) if x % 8 == 0}
        self.lines, self.columns, self.margins = rows, columns, Margins(0, rows - 1)


def _crop(buffer: dict[int, Any], cursor_row: int, rows: int, columns: int) -> int:
    """Cut the rows to this size, and return the cursor's new row."""
    dropped = max(0, cursor_row + 1 - rows)
    kept = {y - dropped: line for y, line in buffer.items() if 0 <= y - dropped < rows}
    for line in kept.values():
        for x in [x for x in line if x >= columns]:
            del line[x]
    buffer.clear()
    buffer.update(kept)
    return cursor_row - dropped


_PLAIN: dict[str, Callable[[Screen], None]] = {
    "\b": Screen.backspace,
    "\t": lambda screen: screen.tab_by(1),
    **dict.fromkeys("\n\v\f", Screen.linefeed),
    "\r": Screen.carriage_return,
    "\x0e": Screen.shift_out,
    "\x0f": Screen.shift_in,
    **dict.fromkeys(("7", "[s"), Screen.save_cursor),
    **dict.fromkeys(("8", "[u"), Screen.restore_cursor),
    "D": Screen.index,
    "E": Screen.next_line,
    "H": Screen.set_tab_stop,
    "M": Screen.reverse_index,
    "c": Screen.reset,
    "[!p": Screen.reset_modes,
}
_COUNTED: dict[str, Callable[[Screen, int], None]] = {
    "[@": Screen.insert_characters,
    "[A": Screen.cursor_up,
    **dict.fromkeys(("[B", "[e"), Screen.cursor_down),
    **dict.fromkeys(("[C", "[a"), Screen.cursor_forward),
    "[D": Screen.cursor_back,
    "[E": Screen.cursor_down1,
    "[F": Screen.cursor_up1,
    **dict.fromkeys(("[G", "[`"), Screen.cursor_to_column),
    "[I": lambda screen, count: screen.tab_by(count or 1),
    **dict.fromkeys(("[J", "[?J"), Screen.erase_in_display),
    **dict.fromkeys(("[K", "[?K"), Screen.erase_in_line),
    "[L": lambda screen, count: screen.scroll_from_cursor(-(count or 1)),
    "[M": lambda screen, count: screen.scroll_from_cursor(count or 1),
    "[P": Screen.delete_characters,
    "[S": lambda screen, count: screen.scroll(count or 1),
    "[T": lambda screen, count: screen.scroll(-(count or 1)),
    "[X": Screen.erase_characters,
    "[Z": lambda screen, count: screen.tab_by(-(count or 1)),
    "[b": Screen.repeat,
    "[d": Screen.cursor_to_line,
    "[g": Screen.clear_tab_stop,
}
