"""The text of a workbook. test_ways_in.py sends one through a server."""

from datetime import date, datetime, time, timedelta
from io import BytesIO

import pytest

from tests.support.images import picture
from tests.support.office import with_part, workbook
from turnwire_server.files import extracted_text
from turnwire_server.files.document_process import read
from turnwire_server.session.file_types import XLSX

SHEET = "xl/worksheets/sheet1.xml"
pytestmark = pytest.mark.usefixtures("no_time_limit")


def lines(data):
    return read(data, XLSX)["text"].split("\n")[3:]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (4111111111111111, "General", "4111111111111111"),
        (1e-7, "General", "0.0000001"),
        (1234.5, "#,##0.00", "1234.50"),
        (1234.5678, "#,##0.00", "1234.5678"),
        (1234567, r"#\ ###\ ##0", "1234567"),
        (0.075, "0%", "7.5%"),
        (0.07, "0.00%", "7.00%"),
        (7, r"0\%", "7%"),
        (501, "00000", "00501"),
        (12345678, "000-00-0000", "012-34-5678"),
        (42, '"INV-"0000', "INV-0042"),
        (-5, "[$£-809]#,##0.00", "-£5.00"),
        (5, r"#,##0.00\ [$€-407]", "5.00 €"),
        (-5, "0.00;[Red]0.00", "-5.00"),
        (-5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_)', "$(5.00)"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_)', "0"),
        (1200, r'"CHF" #,##0.\-', "CHF 1200"),
        (-1200, r"#,##0.\-;[Red]#,##0.\-", "-1200"),
        (-1200, r"0;0\-", "1200-"),
        (12345, '#0"."00', "123.45"),
        (12345, r"#\.##0", "12345"),
        (1234567, r'[>=100000]"₹"##\,##\,##0;"₹"##,##0', "₹1234567"),
        (0.05, "[<1]0%;0", "0.05"),
        (0.5, "#.00", "0.50"),
        (0, "#,###", "0"),
        (1234567, '0.0,,"M"', "1234567"),
        (1234567, "0.00E+00", "1234567"),
        (1.5, "# ?/?", "1.5"),
        (1, '"Yes";;"No"', "1 [shown as Yes]"),
        (date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (datetime(2024, 2, 1, 9, 30), "dd/mm/yyyy", "2024-02-01 09:30:00"),
        (time(9, 30), "h:mm AM/PM", "09:30:00"),
        (timedelta(hours=37, minutes=5), "[h]:mm", "37:05:00"),
        (True, "General", "TRUE"),
        ("007", "0.00", "007"),
        ('a, "b"', "General", '"a, ""b"""'),
    ],
)
def test_a_value_reads_as_it_is_shown_and_keeps_every_digit(value, number_format, text):
    def edit(book, sheet):
        sheet.write(0, 0, value, book.add_format({"num_format": number_format}))

    assert lines(workbook(edit=edit)) == [f"1: {text}"]


@pytest.mark.parametrize("inline", [False, True])
def test_a_part_of_a_cell_that_is_struck_out_or_raised_is_not_run_into_the_rest(inline):
    def edit(book, sheet):
        sheet.write_rich_string(0, 0, book.add_format({"font_strikeout": True}), "5000", " 500")
        sheet.write_rich_string(0, 1, "$100", book.add_format({"font_script": 1}), "1")
        sheet.write_string(0, 2, "plain")

    data = workbook(edit=edit, in_memory=not inline, constant_memory=inline)
    assert lines(data) == ["1: [struck out: 5000] 500,$100^1,plain"]


def test_dates_that_count_from_1904():
    assert lines(workbook([date(2024, 2, 1)], date_1904=True, default_date_format="d mmm yy")) == ["1: 2024-02-01"]


def test_a_formula_gives_its_result_and_never_a_zero_that_only_stands_for_one():
    def edit(_, sheet):
        sheet.write_formula("B1", "=A1*2", None, 8)
        sheet.write_formula("C1", "=A1*3")
        sheet.write_formula("D1", "=A1*4", None, "")
        sheet.write_formula("E1", "=1/0", None, "#DIV/0!")

    data = workbook([4], edit=edit)
    assert lines(data) == ["1: 4,8,=A1*3 [not calculated],=A1*4 [not calculated],#DIV/0!"]
    calculated = with_part(data, "xl/workbook.xml", lambda xml: xml.replace(b' fullCalcOnLoad="1"', b""))
    assert lines(calculated)[0].startswith("1: 4,8,0,")


def test_a_sheets_stated_size_is_not_trusted():
    data = with_part(workbook([1, 2], [3, 4]), SHEET, lambda xml: xml.replace(b'ref="A1:B2"', b'ref="A1"'))
    assert lines(data) == ["1: 1,2", "2: 3,4"]


def test_all_that_is_around_the_cells_is_read_or_named():
    def edit(book, sheet):
        sheet.merge_range("A5:B5", "Total")
        sheet.write("A6", "Cancelled", book.add_format({"font_strikeout": True, "bg_color": "red"}))
        sheet.write_url("C7", "https://example.com/a", string="Terms")
        sheet.set_row(1, options={"hidden": True})
        sheet.set_column("B:C", options={"hidden": True})
        sheet.write_comment("B1", "Disputed")
        sheet.set_footer("&CDraft")
        chart = book.add_chart({"type": "bar"})
        chart.add_series({"values": "=Bills!$B$1:$B$2"})
        chart.set_title({"name": "By month"})
        sheet.insert_chart("E1", chart)
        sheet.insert_image("E20", "a.png", {"image_data": BytesIO(picture().data), "description": "A receipt"})
        sheet.insert_textbox("E30", "Pay by Friday")
        hidden = book.add_worksheet("Rates")
        hidden.write("B2", 3)
        hidden.hide()
        chart = book.add_chart({"type": "pie"})
        chart.add_series({"values": "=Bills!$B$1:$B$2"})
        book.add_chartsheet("Pie").set_chart(chart)

    assert read(workbook(["Ann", 1], ["Bob", 2], edit=edit), XLSX)["text"].split("\n")[1:] == [
        '[sheets: "Bills", "Rates" (hidden), "Pie"]',
        "",
        '[sheet "Bills"]',
        "[A picture is left out, but for its text: A receipt]",
        "[A chart or diagram is left out, but for its text: By month]",
        "[A shape is left out, but for its text: Pay by Friday]",
        "[comment on B1: Disputed]",
        "1: Ann,1",
        "2 (hidden): Bob,2",
        "5: Total",
        "6: Cancelled [struck out]",
        "7: ,,Terms",
        "[hidden columns: B:C]",
        "[merged cells: A5:B5]",
        "[C7 links to https://example.com/a]",
        "[printed footer: Draft]",
        "[The colours of cells are left out.]",
        "",
        '[sheet "Rates" (hidden)]',
        "2: ,3",
        "",
        '[sheet "Pie"]',
        "[A chart or diagram is left out.]",
    ]


@pytest.mark.parametrize(
    ("limit", "value", "place"), [("MAX_CHARACTERS", 300, "in row 2"), ("EXTRACTION_SECONDS", 0, "at the start")]
)
def test_a_cut_says_where_it_is(monkeypatch, limit, value, place):
    monkeypatch.setattr(extracted_text, limit, value)
    assert (
        lines(workbook(*[["x" * 150]] * 5))[-1] == f'[The text stops {place} of sheet "Bills". The rest is left out.]'
    )


def test_a_strict_workbook_does_not_pass_for_an_empty_one():
    usual, strict = b"schemas.openxmlformats.org/spreadsheetml/2006/main", b"purl.oclc.org/ooxml/spreadsheetml/main"
    data = with_part(workbook([1]), "xl/workbook.xml", lambda xml: xml.replace(usual, strict))
    assert "Strict Open XML" in read(data, XLSX)["problem"]
