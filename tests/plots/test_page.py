import base64
import re

import polars as pl

from kuji.plots import style
from kuji.plots.page import Section, render_page, render_png


def test_all_text_is_escaped():
    name = '"><script>春&'
    section = Section(name, [name], pl.DataFrame({name: [name]}), image=b"png", alt=name)
    page = render_page(name, name, [section])
    assert "<script" not in page
    assert page.count("&#34;&gt;&lt;script&gt;春&amp;") == 9


def test_text_is_one_paragraph_or_several():
    page = render_page("Title", "", [Section("A", "one"), Section("B", ["two", "three"]), Section("C")])
    assert re.findall("<p.*>(.*)</p>", page) == ["one", "two", "three"]
    assert "<table" not in page
    assert "<img" not in page


def test_first_and_named_columns_are_text():
    table = pl.DataFrame({"policy": ["ucb"], "reward": ["1,468"], "low": [None], "verdict": ["worse"]})
    page = render_page("Title", "", [Section("A", table=table, text_columns=["verdict"])])
    cells = '<td class="text">ucb</td><td>1,468</td><td></td><td class="text">worse</td>'
    assert cells in re.sub(' data-label="[a-z]+"', "", page)


def test_long_labels_may_break_between_settings():
    page = render_page(
        "Title", "", [Section("A", table=pl.DataFrame({"policy": ["epsilon-greedy:a=1,b=<2"]}))]
    )
    assert "greedy:<wbr>a=1,<wbr>b=&lt;2</td>" in page


def test_the_image_is_embedded_and_nothing_is_fetched():
    image = render_png(style.create_figure(1, width=1))
    assert image.startswith(b"\x89PNG")
    page = render_page("Title", "", [Section("Regret", image=image)])
    assert f'<img alt="Regret" src="data:image/png;base64,{base64.b64encode(image).decode()}">' in page
    assert not re.search(r'(src|href)="(?!data:)|url\(|@import', page)
