"""KV pages as a tree of the prefixes that they spell."""

from dataclasses import dataclass, field

from bonsai_mlx.backends.state import PAGE, Precision
from bonsai_mlx.engine.cache.snapshots import common_length


@dataclass(eq=False)
class Page:
    """A node in a tree of prefixes. Only a full page has children, or more than one holder."""

    precision: Precision
    number: int
    parent: "Page | None" = None
    tokens: list[int] = field(default_factory=list)  # Those whose keys and values it holds.
    children: list["Page"] = field(default_factory=list)
    holders: int = 1

    def match(self, tokens: list[int]) -> tuple[list["Page"], "Page | None", int]:
        """From a root: the full pages that start `tokens`, the best next page, and its share."""
        frontier, start = [self], 0  # Requests that ran together leave twins.
        while True:
            wanted = tokens[start : start + PAGE]
            children = [child for page in frontier for child in page.children]
            full = [child for child in children if len(wanted) == PAGE and child.tokens == wanted]
            if not full:
                break
            frontier, start = full, start + PAGE
        best = max(children, key=lambda child: common_length(child.tokens, wanted), default=None)
        length = common_length(best.tokens, wanted) if best else 0
        path, page = [], best.parent if best and length else frontier[0]
        while page and page.parent:
            path.append(page)
            page = page.parent
        return path[::-1], best if length else None, length

    def is_redundant(self) -> bool:
        assert self.parent
        others = (p.tokens[: len(self.tokens)] for p in self.parent.children if p is not self)
        return not self.children and (not self.tokens or self.tokens in others)
