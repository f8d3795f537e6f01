"""CSV files with a row for each example: written plainly, and read as spreadsheets save them."""

import contextlib
import csv
import pathlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from tfds_builders.errors import InputError

_DELIMITERS = ",;\t"
_MARKDOWN_FENCE = "```"  # Follows a table that is copied from a chat.
_MAX_FIELD_LENGTH = 2**31 - 1  # The csv module's default of 131,072 is less than a model's reply.
_FIELD_LIMIT_LOCK = threading.Lock()


def write_rows(path: pathlib.Path, images: Sequence[str], columns: Mapping[str, Iterable]) -> None:
  # A file's name starts with its published folder, so none can be read as a formula.
  table: dict[str, Any] = {"id": range(len(images)), "image": images, **columns}
  path.parent.mkdir(parents=True, exist_ok=True)
  with path.open("w", newline="", encoding="utf-8") as file:
    write_csv(file, [list(table), *zip(*table.values(), strict=True)])


def write_csv(file: IO[str], rows: Iterable[Iterable[Any]]) -> None:
  """Lines end in LF. Git may convert CRLF, and the file would then no longer match the manifest."""
  csv.writer(file, lineterminator="\n").writerows(rows)


def read_rows(
  path: pathlib.Path, required: Sequence[str], optional: Sequence[str] = ()
) -> list[dict[str, str]]:
  """Reads the rows below the first one that names the `required` columns, in any letter case.

  The file is streamed, and only the `required` and `optional` columns are kept.
  """
  # Only ASCII is needed, which reads the same in UTF-8 and in Windows' code pages.
  with _allow_long_fields(), path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
    for delimiter in _DELIMITERS:
      reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
      rows = ([cell.strip() for cell in row] for row in reader)
      try:
        headers = ([cell.lower().replace(" ", "_") for cell in row] for row in rows)
        if header := next((names for names in headers if set(required) <= set(names)), None):
          if repeated := [name for name in required if header.count(name) > 1]:
            raise InputError(f"{path} has more than one {repeated[0]!r} column.")
          indices = {name: header.index(name) for name in (*required, *optional) if name in header}
          return [
            _select_cells(row, indices, len(header), f"Line {reader.line_num} of {path}")
            for row in rows
            if any(row) and row != [_MARKDOWN_FENCE]
          ]
      except csv.Error as error:
        raise InputError(f"Cannot read {path} as CSV: {error}.") from error
      file.seek(0)
    raise InputError(
      f"{path} has no header with the columns {' and '.join(required)}. It starts with"
      f" {file.read(60)!r}. It must be CSV in UTF-8, with commas, semicolons or tabs between the"
      " cells."
    )


@contextlib.contextmanager
def _allow_long_fields() -> Iterator[None]:
  """The limit is global to the process, so it is restored, by one thread at a time."""
  with _FIELD_LIMIT_LOCK:
    previous_limit = csv.field_size_limit(_MAX_FIELD_LENGTH)
    try:
      yield
    finally:
      csv.field_size_limit(previous_limit)


def _select_cells(
  row: list[str], indices: Mapping[str, int], column_count: int, location: str
) -> dict[str, str]:
  if any(row[column_count:]):
    raise InputError(
      f"{location} has more cells than the header. Quote each cell that contains the delimiter,"
      " such as free text or a number with a decimal comma."
    )
  return {name: row[index] if index < len(row) else "" for name, index in indices.items()}
