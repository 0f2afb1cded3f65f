"""A diagram: boxes, the arrows between them and the frames around them, not yet placed."""

from __future__ import annotations

from dataclasses import dataclass, field

from passlab.views.markup import shortened

TITLE_SIZE, SMALL_SIZE = 12, 10
PADDING, GAP = 10, 6


@dataclass
class Box:
    """`key` is what a click reports. `style` holds class names of picture.css."""

    key: str
    title: str
    note: str = ""  # Beside the title.
    detail: str = ""  # Below it.
    style: str = ""
    tip: str = ""
    badge: str = ""  # Says in words what a highlight says in colour.

    def __post_init__(self) -> None:
        self.title = shortened(self.title, 36)
        self.note, self.detail = shortened(self.note, 30), shortened(self.detail, 54)

    @property
    def size(self) -> tuple[int, int]:
        first = text_width(self.title, TITLE_SIZE * 1.08)
        if self.note:
            first += GAP + text_width(self.note, SMALL_SIZE)
        below = (text_width(line, SMALL_SIZE * 1.04) for line in (self.detail, self.badge))
        height = 24 + 12 * bool(self.detail) + 13 * bool(self.badge)
        return max(round(max(first, *below)) + 2 * PADDING, 36), height


@dataclass
class Frame:
    """Drawn around its members, which are positions in `Diagram.boxes`, and further frames."""

    key: str
    title: str
    members: list[int | Frame] = field(default_factory=list)
    style: str = ""


@dataclass
class Diagram:
    """An arrow is a pair of positions in `boxes`. `ordered` keeps operands from left to right."""

    description: str
    boxes: list[Box] = field(default_factory=list)
    arrows: list[tuple[int, int]] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    ordered: bool = False

    def add(self, box: Box) -> int:
        self.boxes.append(box)
        return len(self.boxes) - 1


# Helvetica's widths in ems, roughly. Graphviz never sees the text, so it cannot measure it.
_WIDTHS = {
    **dict.fromkeys(map(chr, range(33, 0x250)), 0.57),
    **dict.fromkeys("ABCDEFGHKLNOPQRSTUVXYZ", 0.7),
    **dict.fromkeys("fijltrI.,:;!|'()[]/-* ·", 0.31),
    **dict.fromkeys("⟨⟩▸▾", 0.55),
    **dict.fromkeys("mwMW@%", 0.87),
}


def text_width(text: str, font_size: float) -> float:
    return font_size * sum(_WIDTHS.get(character, 1.0) for character in text)
