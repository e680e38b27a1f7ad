"""The consumer's side of the contract: keeping a copy."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any


def canonical(value: Any) -> str:
    """A text that is equal for equal JSON; sort rows by it to compare two sets of them."""
    return json.dumps(value, sort_keys=True)


def replay(messages: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each topic's rows once `messages` are applied in order, sorted by `canonical`."""
    keyed: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    keyless: defaultdict[str, list[str]] = defaultdict(list)
    for message in messages:
        topic, op, key = message["topic"], message["op"], message["key"]
        if op == "truncate":
            keyed[topic].clear()
            keyless[topic].clear()
        elif op not in ("write", "update", "delete"):
            continue
        elif key is None:
            if op != "write":
                keyless[topic].remove(canonical(message["old" if op == "update" else "data"]))
            if op != "delete":
                keyless[topic].append(canonical(message["data"]))
        elif op == "delete":
            keyed[topic].pop(canonical(key), None)
        else:
            keyed[topic][canonical(key)] = message["data"]
    return {
        topic: sorted([*keyed[topic].values(), *map(json.loads, keyless[topic])], key=canonical)
        for topic in [*keyed, *keyless]
    }
