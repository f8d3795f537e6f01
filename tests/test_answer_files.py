"""The parser of CSV answers, on fixed examples and on seeded random input."""

import csv
import io
import random
import tracemalloc

import numpy as np
import pytest

from depthcues_jax import answers
from depthcues_jax.outside.answer_files import read_answers
from tfds_builders.errors import InputError

BINARY, ORDER, POINT = answers.YesOrNo(), answers.Order(), answers.VANISHING_POINT
FRAGMENTS = [*',;\t"\n\r\0 .-+*_e019é\ufeff\u2028', "id", "prediction", "yes", "nan", "1e999", '""']


@pytest.fixture
def parse(tmp_path):
  def parse_content(content, answer=BINARY, row_count=1):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_answers(tmp_path / "a.csv", answer, [f"{i}.png" for i in range(row_count)])

  return parse_content


def format_rows(rows, **dialect):
  csv.writer(file := io.StringIO(), **dialect).writerows(rows)
  return file.getvalue()


def generate_text(rng, max_length):
  return "".join(rng.choices(FRAGMENTS, k=rng.randrange(max_length)))


def generate_file(rng):
  """Returns a valid file in a random dialect, its answer kind, and the values that it holds."""
  answer, expected, rows = rng.choice([BINARY, ORDER, POINT]), [], []
  for index in range(rng.randint(1, 6)):
    if answer.choices:
      values = [rng.choice(answer.choices)]
      cells = [rng.choice({0: ["0", "No", "FALSE"], 1: ["1.0", "yes"], 0.5: ["0,5"]}[values[0]])]
    else:
      values = [round(rng.uniform(-2, 2), 3) for _ in range(2)]
      cells = [rng.choice([f"{x}", f"{x:+.4E}", f"{x}".replace(".", ",")]) for x in values]
    cells = [rng.choice(["{}", " {} ", "**{}**", "{}.", '"{}"']).format(cell) for cell in cells]
    if index and rng.random() < 0.2:
      values, cells = [np.nan] * len(values), [""] * len(cells)
    expected.append(values)
    rows.append([rng.choice(["{}", "00{}", "{}.0"]).format(index), generate_text(rng, 20), *cells])
  rng.shuffle(rows)
  header = ["id", "response", *answer.answer_columns]
  order = rng.sample(range(len(header)), len(header))
  text = format_rows(
    ([row[column] for column in order] for row in [header, *rows]),
    delimiter=rng.choice(",;\t"),
    quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
  )
  return text, answer, expected


@pytest.mark.parametrize(
  ("cell", "expected"),
  [("Yes.", 1), ("**no**", 0), ("**Yes**.", 1), ("`0`", 0), ("“No!”", 0), ("1.", 1), ("1,0", 1)],
)
def test_markup_and_final_punctuation_are_ignored(cell, expected, parse):
  assert parse(format_rows([("id", "prediction"), (0, cell)])) == [[expected]]


@pytest.mark.parametrize(
  "cell", ["-1", ".1", "0_1", "yes?", "no idea", "yes or no", "~~no~~", "nan", ".", "0.5", "!1"]
)
def test_ambiguous_cells_are_refused(cell, parse):
  with pytest.raises(
    InputError, match=r"1 answer\(s\) that are not 0 or 1.*leave prediction empty"
  ):
    parse(format_rows([("id", "prediction"), (0, cell)]))


def test_a_file_without_any_answer_is_refused(parse):
  with pytest.raises(InputError, match="has no answers"):
    parse("id,prediction\n0,\n1\n", row_count=2)


def test_a_table_in_a_markdown_fence_is_read(parse):
  assert parse("```csv\nid,prediction\n0,yes\n```\n") == [[1]]


def test_long_free_text_in_an_unused_column_is_read(parse):
  response = 'It is "hard", because;\n' * 20_000
  assert parse(format_rows([("id", "response", "prediction"), (0, response, "yes")])) == [[1]]


def test_random_valid_files_give_their_values(parse):
  rng = random.Random(0)
  for _ in range(500):
    text, answer, expected = generate_file(rng)
    np.testing.assert_array_equal(parse(text, answer, len(expected)), expected, err_msg=text)


def test_random_cells_give_their_numeric_value_or_an_input_error(parse):
  rng, accepted_count = random.Random(1), 0
  for _ in range(1_000):
    cell = "".join(rng.choices("0123456789.,-+e *_x", k=rng.randint(1, 5)))
    try:
      ((value, _),) = parse(f'id,prediction_x,prediction_y\n0,"{cell}",0', POINT)
    except InputError:
      continue
    accepted_count += 1
    assert value == float(cell.rstrip(" *_.").lstrip(" *_").replace(",", "."))
  assert accepted_count > 100


def test_corrupted_files_give_valid_answers_or_an_input_error(parse):
  rng, accepted_count = random.Random(2), 0
  for _ in range(1_000):
    text, answer, expected = generate_file(rng)
    content = bytearray(text.encode())
    for _ in range(rng.randint(1, 3)):
      start = rng.randrange(len(content) + 1)
      replacement = rng.choice([generate_text(rng, 4).encode(), rng.randbytes(2)])
      content[start : start + rng.randrange(4)] = replacement
    try:
      values = parse(bytes(content), answer, len(expected))
    except InputError:
      continue
    accepted_count += 1
    assert values.shape == np.shape(expected)
    answered = values[~np.isnan(values).all(axis=1)]
    assert (np.isin(answered, answer.choices) if answer.choices else np.isfinite(answered)).all()
  assert 50 < accepted_count < 950


@pytest.mark.parametrize(
  "text",
  [
    "id,prediction\n" + "0" * 300_000 + "x,1",
    "id,prediction\n0," + "1" * 300_000 + "x",
    "id,prediction\n0," + "*" * 300_000 + "x",
    "id,prediction,image\n0,1," + "a/" * 150_000,
    'id,prediction\n0,"' + "a\n" * 150_000,
    "id,prediction," + ",".join(map(str, range(20_000))) + "\n0,1" * 5_000,
  ],
  ids=["id", "number", "markup", "image", "open quote", "wide header"],
)
def test_pathological_files_take_linear_memory_and_give_a_short_error(text, parse):
  """Backtracking would take hours on the long cells, and a dict a row 2 GB on the wide header."""
  tracemalloc.start()
  try:
    with pytest.raises(InputError) as error:
      parse(text)
    _, peak_bytes = tracemalloc.get_traced_memory()
  finally:
    tracemalloc.stop()
  assert peak_bytes < 100 * len(text)
  assert len(str(error.value)) < 1_000
