"""How the demo looks."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.padding import Padding
from rich.syntax import Syntax
from rich.text import Text

from adpipe_demo.index import Message

_COLOURS = {"write": "green", "update": "yellow", "delete": "red", "event": "magenta"}


class Screen:
    def __init__(self, paced: bool) -> None:
        self._console = Console(highlight=False, markup=False)
        self._paced = paced and self._console.is_terminal
        self._steps = 0

    def step(self, title: str) -> None:
        self._pause(1.5 if self._steps else 0)
        self._steps += 1
        self._console.print(f"\n{self._steps}. {title}", style="bold")

    def say(self, text: str = "") -> None:
        self._line(Text(text))

    def done(self, text: str) -> None:
        self._line(Text.assemble(("ok ", "bold green"), text))
        self._pause(0.5)

    def prompt(self, prompt: str, text: str) -> None:
        self._pause(0.8)
        self._line(Text.assemble((f"{prompt} ", "dim"), (text, "cyan")))

    def file(self, name: str, language: str, text: str) -> None:
        self._console.print()
        self._line(Text(name, "underline"))
        syntax = Syntax(text.rstrip(), language, theme="ansi_dark", word_wrap=True)
        self._console.print(Padding(syntax, (0, 0, 0, 5), expand=False))
        self._pause(2)

    def message(self, message: Message) -> None:
        route = f"{message['topic']}.{message['op']}"
        line = Text.assemble("  -> ", (f"{route:<13}", _COLOURS.get(message["op"], "")))
        line.append(_compact(message["key" if message["op"] == "delete" else "data"]))
        self._line(line)
        if message["old"]:
            self._line(Text(f"{'was':>17} {_compact(message['old'])}", "dim"))

    def end(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    @contextmanager
    def busy(self, text: str) -> Iterator[Callable[[str], None]]:
        """Shows a spinner; yields a function that takes news of the progress."""
        with self._console.status(Text(text)):
            yield lambda news: self._line(Text(news, "dim"))

    def _line(self, text: Text) -> None:
        self._console.print(Text("   ") + text, soft_wrap=True)

    def _pause(self, seconds: float) -> None:
        if self._paced:
            time.sleep(seconds)


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
