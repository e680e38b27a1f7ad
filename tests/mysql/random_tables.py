"""Seeded random columns, and SQL for values that fit them, edges first."""

import json
import struct

LETTERS = "aZ09 '\"\\%_,\0\n\téßñ€Ωжשع中文ソ한🙂\u200b"
CHARSETS = [
    "utf8mb4", "utf8mb3", "latin1", "ascii", "utf16", "utf16le", "utf32", "ucs2", "gbk", "big5",
    "sjis", "ujis", "euckr", "koi8r", "greek",
]  # fmt: skip


def literal(text):
    return f"_utf8mb4 X'{text.encode().hex()}'"


def text(rng, longest):
    size = rng.choice([0, longest, rng.randint(0, longest)])
    return "".join(rng.choices(LETTERS, k=size))


def document(rng, depth=3):
    kind = rng.randrange(8 if depth else 5)
    if kind == 0:
        return rng.choice([None, True, False])
    if kind <= 2:
        bits = rng.choice([7, 15, 16, 31, 32, 63])
        return rng.choice([-(2**bits), 2**bits - 1, 2**bits, rng.getrandbits(bits)])
    if kind == 3:
        return rng.choice([0.5, -1.0, 1e300, rng.random()])
    if kind == 4:
        return text(rng, rng.choice([3, 200]))
    if kind == 5:
        return [document(rng, depth - 1) for _ in range(rng.randrange(5))]
    return {text(rng, 3): document(rng, depth - 1) for _ in range(rng.randrange(5))}


def column(rng, mariadb):
    """A type, and a function that gives a value of it."""
    makers = [_integer, _decimal, _real, _bits, _text, _text, _binary, _members, _moment, _moment]
    return rng.choice([*makers, _time, _json, _mariadb if mariadb else _geometry])(rng)


def _integer(rng):
    name, bits = rng.choice(
        [("TINYINT", 8), ("SMALLINT", 16), ("MEDIUMINT", 24), ("INT", 32), ("BIGINT", 64)]
    )
    if rng.random() < 0.15:
        return "YEAR", lambda: rng.choice([0, 1901, 2155, rng.randint(1901, 2155)])
    low = rng.choice([0, -(2 ** (bits - 1))])
    high = low + 2**bits - 1
    sign = "" if low else " UNSIGNED"
    return name + sign, lambda: rng.choice([low, high, 0, rng.randint(low, high)])


def _decimal(rng):
    precision = rng.choice([rng.randint(1, 20), rng.randint(1, 65)])
    scale = rng.randint(0, min(precision, 30))

    def value():
        digits = "".join(rng.choices(rng.choice(["9", "0", "0001", "0123456789"]), k=precision))
        return f"{rng.choice('-+')}0{digits[: precision - scale]}.{digits[precision - scale :]}"

    return f"DECIMAL({precision},{scale})", value


def _real(rng):
    name, code, size = rng.choice([("FLOAT", "f", 4), ("DOUBLE", "d", 8)])

    def value():
        number = struct.unpack(code, rng.randbytes(size))[0]
        return f"{rng.choice([0.1, 1e-45, -3.4e38, number if abs(number) < 1e308 else 0]):.17e}"

    return name, value


def _bits(rng):
    bits = rng.randint(1, 64)
    return f"BIT({bits})", lambda: rng.choice([0, 2**bits - 1, rng.getrandbits(bits)])


def _text(rng):
    size = rng.choice([0, 1, 63, 64, 85, 86, 255])
    name = rng.choice([f"CHAR({size})", f"VARCHAR({size})", f"VARCHAR({size + 1})", "TEXT"])
    name = rng.choice([name, name, "TINYTEXT", "MEDIUMTEXT", "LONGTEXT"])
    return f"{name} CHARACTER SET {rng.choice(CHARSETS)}", lambda: literal(text(rng, size))


def _binary(rng):
    size = rng.choice([1, 4, 16, 255])
    name = rng.choice([f"BINARY({size})", f"VARBINARY({size + 1})", "TINYBLOB", "BLOB", "LONGBLOB"])
    letters = b" \0\0a\xff"
    return name, lambda: f"X'{bytes(rng.choices(letters, k=rng.randint(0, size))).hex()}'"


def _members(rng):
    kind, count = rng.choice([("ENUM", 3), ("ENUM", 300), ("SET", 5), ("SET", 17), ("SET", 64)])
    members = ", ".join(f"'{rng.choice(['m', 'é', 'x y'])}{index}'" for index in range(count))
    charset = rng.choice(["utf8mb4", "latin1", "utf16", "utf32"])
    top = count if kind == "ENUM" else 2**count - 1
    return f"{kind}({members}) CHARSET {charset}", lambda: rng.choice([0, top, rng.randint(0, top)])


def _moment(rng):
    name = rng.choice(["DATE", f"DATETIME({rng.randint(0, 6)})", f"TIMESTAMP({rng.randint(0, 6)})"])

    def value():
        year = rng.randint(1971, 2037) if name[0] == "T" else rng.choice([0, 1, 2024, 9998])
        day = f"{year:04}-{rng.randint(0, 12):02}-{rng.randint(0, 31):02}"
        return f"'{day} {rng.randrange(24)}:{_rest_of_time(rng)}'"

    return name + " NULL", value


def _time(rng):
    def value():
        return f"'{rng.choice(['', '-'])}{rng.choice([0, 0, 23, 837])}:{_rest_of_time(rng)}'"

    return f"TIME({rng.randint(0, 6)})", value


def _rest_of_time(rng):
    micros = rng.choice([0, 1, 500000, rng.randrange(10**6)])
    return f"{rng.choice([0, 59])}:{rng.randrange(60)}.{micros:06}"


def _json(rng):
    return "JSON", lambda: literal(json.dumps(document(rng), ensure_ascii=False))


def _geometry(rng):
    shapes = ["POINT(1 2)", "LINESTRING(0 0,1 1.5)", "MULTIPOINT(1 1,2 2)"]
    return "GEOMETRY", lambda: f"ST_GeomFromText('{rng.choice(shapes)}', {rng.choice([0, 4326])})"


def _mariadb(rng):
    def groups():
        return [rng.choice(["0000", "0000", "ffff", rng.randbytes(2).hex()]) for _ in range(8)]

    def uuid():
        digits = "".join(groups())
        return f"'{digits[:12]}{rng.choice('147')}{digits[13:16]}{rng.choice('8b')}{digits[17:]}'"

    return rng.choice(
        [
            ("UUID", uuid),
            ("INET6", lambda: f"'{':'.join(groups())}'"),
            ("INET4", lambda: f"'{rng.randrange(256)}.0.{rng.choice([0, 7])}.0'"),
            (
                "VARCHAR(255) COMPRESSED CHARSET latin1",
                lambda: f"REPEAT('é', {rng.randrange(256)})",
            ),
            ("BLOB COMPRESSED", lambda: f"REPEAT('ab', {rng.choice([0, 3, 9000])})"),
            _geometry(rng),
        ]
    )
