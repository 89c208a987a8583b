"""The cache of auxiliary models' replies. It is one SQLite file, because a large study has millions of them."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

from filelock import FileLock

from cotlab.storage.files import FORMAT_VERSION, CorruptFileError, check_format_version, check_writable, get_workspace
from cotlab.storage.migration import read_legacy_reply
from cotlab.utils import compute_hash


class ReplyCache:
    """Replies by prompt. `source` identifies whatever determines a reply besides the name of the `model`."""

    def __init__(self, source: str, model: str) -> None:
        self.source, self.model = source, model
        self.directory = get_workspace() / "runs" / "replies"

    def get_replies(self, prompts: Sequence[str]) -> dict[str, str]:
        check_writable(self.directory)  # before any call is paid for
        replies = {}
        with self._connect() as database:
            for prompt in prompts:
                key = compute_hash(self.source, self.model, prompt)
                row = database.execute("SELECT reply FROM replies WHERE key = ?", [key]).fetchone()
                reply = row[0] if row else read_legacy_reply(self.directory, key)
                if reply is not None:
                    replies[prompt] = reply
        return replies

    def add_replies(self, replies: Mapping[str, str | None]) -> None:
        """Store replies by prompt. A failed call, whose reply is None, is skipped."""
        with self._connect() as database:
            for prompt, reply in replies.items():
                if reply is not None:
                    row = compute_hash(self.source, self.model, prompt), self.model, reply
                    database.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", row)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        path = self.directory / "replies.sqlite"
        # A file lock, because SQLite's own times out after a few seconds.
        with FileLock(self.directory / "lock"), closing(sqlite3.connect(path)) as database:
            try:
                (version,) = database.execute("PRAGMA user_version").fetchone()
            except sqlite3.DatabaseError:
                raise CorruptFileError(f"{path} is corrupt: it is not an SQLite database.") from None
            check_format_version(path, version)
            if version == 0:
                database.execute("CREATE TABLE IF NOT EXISTS replies (key PRIMARY KEY, model, reply) WITHOUT ROWID")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            with database:
                yield database
