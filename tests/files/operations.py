"""Seeded random things to do to a folder."""

import os
import random
import shutil
from contextlib import suppress

NAMES = ["a", "b", "a.b", "c d", "é"]


class Operations:
    def __init__(self, root, outside, seed):
        self.root, self.outside = root, outside
        self.chance = random.Random(seed)
        outside.mkdir()

    def run(self, count):
        kinds = [self.write] * 6 + [self.append, self.save, self.touch, self.link, self.remove]
        kinds += [self.move, self.move, self.move_out, self.move_in, self.move_in]
        for _ in range(count):
            with suppress(OSError):  # such as a file where a folder is needed
                self.chance.choice(kinds)()

    def new(self):
        path = self.root.joinpath(*self.chance.choices(NAMES, k=self.chance.choice([1, 2, 3, 3])))
        if any(part.is_symlink() for part in (path, *path.parents[:2])):
            raise OSError
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def existing(self):
        return self.chance.choice(sorted(self.root.rglob("*")) or [self.root / "a"])

    def text(self):
        return self.chance.choice(["same", str(self.chance.random())])

    def write(self):
        self.new().write_text(self.text())

    def append(self):
        with self.new().open("a") as file:
            file.write(self.text())

    def save(self):
        (self.root / "saving").write_text(self.text())
        (self.root / "saving").replace(self.existing())

    def touch(self):
        os.utime(self.existing(), (1, self.chance.randrange(3)), follow_symlinks=False)

    def link(self):
        self.new().symlink_to(self.outside)

    def remove(self):
        path = self.existing()
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()

    def move(self):
        self.existing().replace(self.new())

    def move_out(self):
        path = self.existing()
        path.replace(self.outside / str(path.relative_to(self.root)).replace("/", "+"))

    def move_in(self):
        path = self.chance.choice(sorted(self.outside.iterdir()) or [self.outside / "a"])
        target = self.root / path.name.replace("+", "/")
        if not any(parent.is_symlink() for parent in target.parents[:2]):
            path.replace(target)
