"""Small real workbooks and Word files."""

from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

import docx
import xlsxwriter
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

NAMESPACES = (
    nsdecls("w", "r", "m") + ' xmlns:v="urn:schemas-microsoft-com:vml"'
    ' xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
)


def workbook(*rows, edit=None, **options):
    """`edit` is given the book and its first sheet."""
    file = BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True, **options}) as book:
        sheet = book.add_worksheet("Bills")
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        if edit:
            edit(book, sheet)
    return file.getvalue()


def word_file(*paragraphs, edit=None):
    """A paragraph that starts with "<" is the XML inside one. `edit` is given the document."""
    document = docx.Document()
    for text in paragraphs:
        paragraph = document.add_paragraph("" if text.startswith("<") else text)
        if text.startswith("<"):
            paragraph._p.extend(parse_xml(f"<w:p {NAMESPACES}>{text}</w:p>"))
    if edit:
        edit(document)
    file = BytesIO()
    document.save(file)
    return file.getvalue()


def with_part(data, name, change):
    """The same archive, with a part changed or added."""
    file = BytesIO()
    with ZipFile(BytesIO(data)) as old, ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as new:
        parts = {each: old.read(each) for each in old.namelist()}
        for each, content in (parts | {name: change(parts.get(name))}).items():
            new.writestr(each, content)
    return file.getvalue()
