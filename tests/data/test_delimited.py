import pandas as pd
import pytest

from neuroprofile.data.delimited import sniff
from neuroprofile.data.tables import as_texts, read_table

REVIEWS = pd.DataFrame(
    {"text": ["Dull, slow; long", 'A "gem"\u2028really', "Two\nlines"], "stars": ["1", "5", "3"]}
)


@pytest.mark.parametrize("title", ["", "Reviews\n\n"])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_of_text_is_read_as_pandas_wrote_it(tmp_path, title, separator, encoding):
    path = tmp_path / "reviews.csv"
    path.write_bytes((title + REVIEWS.to_csv(index=False, sep=separator)).encode(encoding))
    table = read_table(path, from_json=None)
    assert as_texts(table.cells).to_dict("list") == REVIEWS.to_dict("list")


def test_rows_have_the_line_numbers_of_the_file():
    text = "Title\r\n\r\nname;weight\r\na;0,5\r\n;\r\nb;1,5"
    layout = sniff(text)
    assert layout.header == ["name", "weight"]
    assert list(layout.rows(text, "a.csv")) == [(4, ["a", "0,5"]), (6, ["b", "1,5"])]


@pytest.mark.parametrize("label", ["coat,long", "coat;long"])
def test_a_label_with_another_separator_does_not_hide_the_spaces(label):
    layout = sniff("".join(f"{label} {' '.join([str(row)] * 64)}\n" for row in range(5)))
    assert (layout.separator, len(layout.sample[0])) == (" ", 65)
