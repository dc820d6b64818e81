"""Files of over a megabyte are read into compact types, which must not change any result."""

import pytest

from kuji.errors import KujiError
from kuji.tables import read_counts, read_table

ROWS_PER_ARM = 100_000


def read_long_table(tmp_path, last_lines):
    (tmp_path / "log.csv").write_text(
        "arm,probability,clicks\n" + "007,0.25,1\n7,0.75,0\n" * ROWS_PER_ARM + last_lines
    )
    return read_table(tmp_path / "log.csv")


@pytest.mark.parametrize(
    "last_lines", ["7,0.5,1\n", " 7 , 0.5 , true\n,,\n\n", '7,"50%",1\n', "7,0.5,1\nTotal,,100001\n"]
)
def test_later_rows_may_have_another_format(tmp_path, last_lines):
    table = read_long_table(tmp_path, last_lines)
    assert read_counts(table).rows() == [("007", ROWS_PER_ARM, ROWS_PER_ARM), ("7", ROWS_PER_ARM + 1, 1)]
    assert table.numbers("probability").tail(2).to_list() == [0.75, 0.5]
    assert table.is_numeric("clicks")


@pytest.mark.parametrize(
    ("last_lines", "problem"),
    [
        ("7,0.5,x\n", ", column 'clicks': 'x' is not"),
        (",0.5,1\n", ", column 'arm'"),
        ("7,0,5,1\n", ": 4 cells"),
    ],
)
def test_an_invalid_last_row_is_located(tmp_path, last_lines, problem):
    with pytest.raises(KujiError, match=f"line {2 * ROWS_PER_ARM + 2}{problem}"):
        read_counts(read_long_table(tmp_path, last_lines))


def test_an_arm_may_first_appear_in_the_last_row(tmp_path):
    assert read_counts(read_long_table(tmp_path, "new,0.5,1\n")).row(-1) == ("new", 1, 1)


@pytest.mark.parametrize("reward", [300, -1, 0.5])
def test_a_reward_may_not_fit_the_type_of_the_first_rows(tmp_path, reward):
    assert read_long_table(tmp_path, f"7,0.5,{reward}\n").numbers("clicks")[-1] == reward


def test_a_repeated_header_and_a_footer_are_dropped(tmp_path):
    (tmp_path / "log.csv").write_text(("arm,revenue\n" + "a,1.5\nb,2.5\n" * ROWS_PER_ARM) * 2 + "\nPage 1\n")
    assert len(read_table(tmp_path / "log.csv")) == 4 * ROWS_PER_ARM


def test_a_long_file_of_arms_and_amounts_has_no_notes(tmp_path):
    (tmp_path / "log.csv").write_text("arm,country,revenue\n" + "a,,1.5\nb,All,2.5\n" * ROWS_PER_ARM)
    assert read_table(tmp_path / "log.csv").notes == ()
