"""Corrupts files, for tests of recovery."""

import os
import random


def flip_bit(content):
    flipped = bytearray(content)
    flipped[random.Random(len(content)).randrange(len(content))] ^= 1
    return bytes(flipped)


CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "flipped bit": flip_bit,
    "JSON list": lambda content: b"[1]",
    "JSON object": lambda content: b'{"version": 1}',
}


def corrupt_file(path, kind):
    """Apply `CORRUPTIONS[kind]` to `path`. Like a disk error, it preserves the mtime."""
    status = path.stat()
    path.write_bytes(CORRUPTIONS[kind](path.read_bytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
