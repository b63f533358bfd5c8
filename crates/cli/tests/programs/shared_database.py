"""Writes large rows to an SQLite database, and has a process outside tasio read each as soon as it is committed.

Usage: shared_database.py write|read JOURNAL-MODE. The two take turns through the pipes ../written and ../read.
"""

import os
import sqlite3
import sys

ROWS = 12
role, mode = sys.argv[1:]


def row(number):
    return bytes([number]) * 300_000


def write(database, written, read):
    database.execute("pragma page_size = 65536")
    database.execute(f"pragma journal_mode = {mode}")
    database.execute("create table rows (value blob)")
    source = os.memfd_create("input")
    for number in range(ROWS):
        os.pwrite(source, row(number), 0)
        database.execute("insert into rows values (?)", [os.pread(source, 300_000, 0)])
        written.write(b".")
        assert read.read(1) == b"."


def check(database, written, read):
    for count in range(1, ROWS + 1):
        assert written.read(1) == b"."
        assert [value for (value,) in database.execute("select value from rows")] == [*map(row, range(count))]
        read.write(b".")


work, first, second = (write, "wb", "rb") if role == "write" else (check, "rb", "wb")
with open("../written", first, 0) as written, open("../read", second, 0) as read:
    work(sqlite3.connect("database", isolation_level=None), written, read)
