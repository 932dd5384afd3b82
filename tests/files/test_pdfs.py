"""The text of a PDF holds what a reader would see, or says what is missing."""

from io import BytesIO

import pytest
from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, DecodedStreamObject, DictionaryObject, NameObject, StreamObject, read_object

from tests.support.images import picture
from tests.support.pdfs import pdf
from turnwire import Document
from turnwire_server.files import extracted_text
from turnwire_server.files.document_process import read
from turnwire_server.session.file_types import PDF

pytestmark = pytest.mark.usefixtures("no_time_limit")
BESIDE = "/Rect [200 715 300 735]"
APART = "/Rect [200 15 300 35]"


def parsed(source):
    return read_object(BytesIO(source.encode("latin-1") + b" "), None)


def saved(writer):
    file = BytesIO()
    writer.write(file)
    return file.getvalue()


def annotated(*annotations):
    writer = PdfWriter(BytesIO(pdf("Amount")))
    writer.pages[0][NameObject("/Annots")] = ArrayObject(writer._add_object(parsed(f"<<{a}>>")) for a in annotations)
    return saved(writer)


def lines(data):
    return read(data, PDF)["text"].split("\n")


async def test_a_filled_form_reaches_a_model_that_takes_no_pdfs(serve, model):
    client, model.script = (await serve('[models."scripted:m"]\ntakes_pdfs = false')).client, ["done"]
    await client.ask(Document(annotated(f"/Subtype /Widget /FT /Tx /T (f1) /V (412.50) {BESIDE}")))
    assert 'Amount\n[field "f1", beside "Amount": 412.50]' in model.requests[0].last_text


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        ("/Widget /FT /Tx /T (a) /TU (Payee)", '[field "Payee": (empty)]'),
        ("/Widget /T (b) /Parent <</FT /Tx /T (a) /V (/x)>>", '[field "a.b": /x]'),
        ("/Widget /FT /Btn /T (a) /V /Yes /AS /Yes", '[field "a": checked (option Yes)]'),
        ("/Widget /FT /Btn /T (a) /V /Off", '[field "a": not checked]'),
        (
            "/Widget /AP <</N <</Cash 1>>>> /Parent <</FT /Btn /T (a) /V /Card>>",
            '[field "a": not checked (option Cash)]',
        ),
        ("/Widget /FT /Ch /T (a) /V (2) /Opt [[(1) (EUR)] [(2) (GBP)]]", '[field "a": GBP]'),
        ("/Widget /FT /Sig /T (a)", '[field "a": not signed]'),
        ("/Text /T (Ann) /Contents (Do not pay)", "[comment by Ann: Do not pay]"),
        ("/FreeText /Contents (412)", "[added text: 412]"),
        ("/Stamp /Name /Void", "[stamp: Void (its picture is left out)]"),
        ("/Ink", "[handwriting: the mark itself is left out]"),
        ("/FileAttachment /FS <</F (a.csv)>>", "[attachment: the file 'a.csv' is left out]"),
        ("/Link /A <</URI (https://example.com)>>", "[link to https://example.com]"),
        ("/Text /F (x)", "[A field or a comment on this page cannot be read.]"),
        ("/Widget /FT /Tx /T (a) /V (unseen) /F 2", "Amount"),
    ],
)
def test_what_lies_on_a_page(annotation, text):
    assert lines(annotated(f"/Subtype {annotation} {APART}"))[-1] == text


def test_a_field_that_is_only_drawn_is_not_empty():
    writer = PdfWriter(BytesIO(annotated(f"/Subtype /Widget /FT /Tx /T (a) {APART}")))
    look = DecodedStreamObject()
    look.set_data(b"BT /F1 9 Tf (4,250.00) Tj ET")
    look[NameObject("/Resources")] = writer.pages[0]["/Resources"]
    writer.pages[0]["/Annots"][0].get_object()[NameObject("/AP")] = DictionaryObject(
        {NameObject("/N"): writer._add_object(look)}
    )
    assert lines(saved(writer))[-1] == '[field "a": 4,250.00 (as drawn; no value is saved)]'


def test_a_scan_among_text_pages_is_named():
    scan = BytesIO()
    Image.open(BytesIO(picture().data)).save(scan, "PDF")
    writer = PdfWriter(BytesIO(pdf("Cover", b"", "Stamped")))
    writer.append(scan)
    writer.pages[2].merge_page(writer.pages[3])
    assert lines(saved(writer)) == [
        *("[page 1]", "Cover", ""),
        *("[page 3]", "Stamped", "[The pictures on this page, and any text in them, are left out.]", ""),
        *("[page 4]", "[This page is a scan or a drawing with no text, and is left out.]"),
    ]
    assert read(scan.getvalue(), PDF) == {"pages": 1, "text": ""}


def test_a_chart_that_is_drawn_beside_text_is_named():
    writer = PdfWriter(BytesIO(pdf("Sales", b"72 72 20 90 re f")))
    writer.pages[0].merge_page(writer.pages[1])
    note = "[Its lines and shapes, such as those of a table or a chart, are left out.]"
    assert lines(saved(writer))[:3] == ["[page 1]", "Sales", note]


def test_attached_files_and_xfa_data_come_before_any_cut(monkeypatch):
    monkeypatch.setattr(extracted_text, "MAX_CHARACTERS", 200)
    writer = PdfWriter(BytesIO(pdf("Please wait" * 50, "More")))
    writer.add_attachment("invoice.xml", b"<a/>")
    xfa = StreamObject()
    xfa.set_data(b'<x xmlns:d="http://www.xfa.org/schema/xfa-data/1.0/"><d:data><f><sum>412</sum></f></d:data></x>')
    writer.root_object[NameObject("/AcroForm")] = DictionaryObject({NameObject("/XFA"): writer._add_object(xfa)})
    found = lines(saved(writer))
    assert found[0] == "[The attached file 'invoice.xml' is left out.]"
    assert "XFA form" in found[1] and found[2] == "f.sum: 412"
    assert found[-1] == "[The text stops on page 1 of 2. The rest is left out.]"


def test_a_font_that_hides_its_letters_is_named():
    writer = PdfWriter(BytesIO(pdf(b"BT /F1 12 Tf <00240025> Tj ET")))
    font = "<</Subtype /Type0 /BaseFont /A /Encoding /Identity-H /DescendantFonts [<</Subtype /CIDFontType2>>]>>"
    writer.pages[0]["/Resources"]["/Font"][NameObject("/F1")] = parsed(font)
    assert "garbled" in lines(saved(writer))[-1]
