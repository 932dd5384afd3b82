"""The text of a Word file. test_ways_in.py sends one through a server."""

from io import BytesIO

import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part

from tests.support.images import picture
from tests.support.office import NAMESPACES, with_part, word_file
from turnwire_server.files.document_process import read
from turnwire_server.session.file_types import DOCX

pytestmark = pytest.mark.usefixtures("no_time_limit")


def lines(data):
    return read(data, DOCX)["text"].split("\n")


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


BOX = f"<w:pict><v:textbox><w:txbxContent><w:p>{run('Urgent')}</w:p></w:txbxContent></v:textbox></w:pict>"
PARAGRAPHS = {
    "Pay [deleted by Ann: 500][inserted by Ann: 50]": run("Pay ")
    + '<w:del w:author="Ann"><w:r><w:delText>500</w:delText></w:r></w:del>'
    + f'<w:ins w:author="Ann">{run("50")}</w:ins>',
    "[text box: Urgent]": f'<w:r><mc:AlternateContent><mc:Choice Requires="v">{BOX}</mc:Choice>'
    f"<mc:Fallback>{BOX}</mc:Fallback></mc:AlternateContent></w:r>",
    "[hidden: a][struck out: b]c": run("a", "<w:vanish/>")
    + run("b", "<w:strike/>")
    + run("c", '<w:strike w:val="0"/>'),
    "500^1": run("500") + run("1", '<w:vertAlign w:val="superscript"/>'),
    "[equation, without its layout: 1 2]": "<m:oMath><m:f><m:num><m:r><m:t>1</m:t></m:r></m:num>"
    "<m:den><m:r><m:t>2</m:t></m:r></m:den></m:f></m:oMath>",
    "Ann": f"<w:sdt><w:sdtContent>{run('Ann')}</w:sdtContent></w:sdt>",
    "[not filled in: Name]": "<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr>"
    f"<w:sdtContent>{run('Name')}</w:sdtContent></w:sdt>",
    "☒ Yes": "<w:r><w:fldChar><w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData></w:fldChar></w:r>"
    "<w:r><w:instrText>FORMCHECKBOX</w:instrText></w:r>" + run(" Yes"),
    "a\tb": '<w:pPr><w:tabs><w:tab w:pos="9"/></w:tabs></w:pPr>' + run("a") + "<w:r><w:tab/></w:r>" + run("b"),
}


@pytest.mark.parametrize("text", PARAGRAPHS)
def test_a_paragraph_reads_as_it_is_shown(text):
    assert lines(word_file(PARAGRAPHS[text])) == [text]


def test_a_style_counts_as_the_same_setting_on_the_text_would():
    def edit(document):
        document.styles.add_style("Gone", WD_STYLE_TYPE.CHARACTER).font.strike = True
        document.styles.add_style("Old", WD_STYLE_TYPE.CHARACTER).base_style = document.styles["Gone"]
        document.styles.add_style("Unseen", WD_STYLE_TYPE.PARAGRAPH).font.hidden = True
        document.add_paragraph("Pay ").add_run("5000", style="Old")
        document.add_paragraph("To 999", style="Unseen").add_run(" or not").font.hidden = False

    assert lines(word_file(edit=edit)) == ["Pay [struck out: 5000]", "[hidden: To 999] or not"]


def test_tables_margins_notes_and_pictures():
    def edit(document):
        document.sections[0].header.paragraphs[0].text = "Acme Ltd"
        document.sections[0].footer.paragraphs[0].text = "IBAN DE02"
        table = document.add_table(3, 2)
        table.cell(0, 0).merge(table.cell(0, 1)).text = "Fees"
        table.cell(1, 0).merge(table.cell(2, 0)).text = "May"
        table.cell(1, 1).text, table.cell(2, 1).text = "1|2", "3\n4"
        document.add_picture(BytesIO(picture().data))
        document.add_comment(document.add_paragraph().add_run("Net 30"), "Too long", author="Bob")
        notes = (
            f'<w:footnotes {NAMESPACES}><w:footnote w:id="2"><w:p>{run("Before tax")}</w:p></w:footnote></w:footnotes>'
        )
        part = Part(PackURI("/word/footnotes.xml"), "application/xml", notes.encode())
        document.part.relate_to(part, "http://schemas.openxmlformats.org/officeDocument/2006/relationships/footnotes")

    assert lines(word_file(run("412") + '<w:r><w:footnoteReference w:id="2"/></w:r>', edit=edit)) == [
        "[header: Acme Ltd]",
        "[footer: IBAN DE02]",
        "412[footnote 2]",
        "[table]",
        "| Fees | [merged with left] |",
        "| May | 1\\|2 |",
        "| [merged with above] | 3 <br> 4 |",
        "[end of table]",
        "[A picture is left out.]",
        "Net 30[comment 0]",
        "[footnote 2: Before tax]",
        "[comment 0 by Bob: Too long]",
    ]


def test_clauses_have_the_numbers_that_word_shows():
    levels = "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="1"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for depth, (style, text) in enumerate([("decimal", "%1."), ("decimal", "%1.%2"), ("lowerRoman", "(%3)")])
    )
    numbering = (
        f'<w:numbering {NAMESPACES}><w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
        '<w:num w:numId="5"><w:abstractNumId w:val="0"/></w:num><w:num w:numId="6"><w:abstractNumId w:val="0"/>'
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride></w:num></w:numbering>'
    )
    places = [(5, 1), (5, 2), (5, 2), (5, 1), (5, 0), (5, 1), (6, 0), (6, 0)]
    clauses = (f'<w:pPr><w:numPr><w:ilvl w:val="{b}"/><w:numId w:val="{a}"/></w:numPr></w:pPr>' for a, b in places)
    by_style = '<w:pPr><w:pStyle w:val="ListNumber"/></w:pPr>'
    data = word_file(*(each + run("x") for each in (by_style, *clauses)))
    styled = with_part(data, "word/styles.xml", lambda xml: xml.replace(b'numId w:val="7"', b'numId w:val="5"'))
    found = lines(with_part(styled, "word/numbering.xml", lambda _: numbering))
    assert found == [f"{each} x" for each in ("1.", "1.1", "(i)", "(ii)", "1.2", "2.", "2.1", "1.", "2.")]


def test_a_blank_document_says_so():
    assert lines(word_file()) == ["[This document is blank.]"]
