"""GBNF's rules as llguidance's Lark, with the same language.

llguidance has a lexer, whose terminals take all the text that they can and give none back. GBNF has
no lexer. So a grammar without recursion becomes a single terminal. In a recursive grammar, each
character is a terminal.
"""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.sampling.gbnf import Characters, Item, Rule


def as_lark(rules: list[Rule]) -> str:
    live = _without_dead_ends(rules)
    if 0 not in live:
        raise InputError("The grammar allows no text: its root can never be completed.")
    uses = _uses(live)
    prefix = "r" if _is_recursive(uses) else "R"  # Capitals make a terminal.

    def written(item: Item) -> str:
        symbol, least, most = item
        name = f"{prefix}{symbol}" if isinstance(symbol, int) else _character_class(symbol)
        return name if (least, most) == (1, 1) else f"{name}{{{least},{most or ''}}}"

    def body(rule: Rule) -> str:
        return " | ".join(" ".join(map(written, sequence)) or '""' for sequence in rule)

    return "\n".join([f"start: {prefix}0", *(f"{prefix}{n}: {body(live[n])}" for n in uses)])


def _without_dead_ends(rules: list[Rule]) -> dict[int, Rule]:
    """Keep only what can be completed, so that no reply enters a rule that it cannot finish."""
    # For each symbol, the alternatives that need it, as (rule's number, symbols not yet live).
    waiting = defaultdict[Characters | int, list[tuple[int, set[Characters | int]]]](list)
    completed, live = [], set[int]()
    for number, rule in enumerate(rules):
        for sequence in rule:
            needs = {item.symbol for item in sequence if item.least and not _is_character(item)}
            if not needs:
                completed.append(number)
            for symbol in needs:
                waiting[symbol].append((number, needs))
    while completed:
        symbol = completed.pop()
        live.add(symbol)
        for number, needs in waiting.pop(symbol, ()):
            needs.remove(symbol)
            if not needs:
                completed.append(number)

    def is_live(item: Item) -> bool:
        return item.symbol in live or _is_character(item)

    return {
        number: [
            [item for item in sequence if is_live(item) and item.most != 0]
            for sequence in rules[number]
            if all(is_live(item) or not item.least for item in sequence)
        ]
        for number in live
    }


def _is_character(item: Item) -> bool:
    return isinstance(item.symbol, tuple) and bool(item.symbol)


def _uses(rules: dict[int, Rule]) -> dict[int, set[int]]:
    """For each rule that the root reaches, the rules that it names."""
    uses: dict[int, set[int]] = {}
    waiting = [0]
    while waiting:
        if (number := waiting.pop()) not in uses:
            symbols = (item.symbol for sequence in rules[number] for item in sequence)
            uses[number] = {symbol for symbol in symbols if isinstance(symbol, int)}
            waiting += uses[number]
    return uses


def _is_recursive(uses: dict[int, set[int]]) -> bool:
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def _character_class(characters: Characters) -> str:
    ranges = (rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in characters)
    return f"/[{''.join(ranges)}]/"
