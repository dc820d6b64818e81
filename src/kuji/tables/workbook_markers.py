"""Whether an .xls or .ods workbook has hidden rows or error values, which fastexcel does not expose."""

import re
import zipfile
from typing import BinaryIO, NamedTuple

from kuji.tables.content import seek_to_start

_XLS_ERROR_CODE = rb"[\x00\x07\x0f\x17\x1d\x24\x2a]"
# The records Row with fDyZero, and BoolErr or Formula with an error, of the specification [MS-XLS].
_XLS_HIDDEN_ROW = re.compile(rb"\x08\x02\x10\x00.{12}[\x20-\x3f\x60-\x7f\xa0-\xbf\xe0-\xff]\x01", re.DOTALL)
_XLS_ERROR = re.compile(
    rb"\x05\x02\x08\x00.{6}%b\x01|\x06\x00.{8}\x02.%b.{3}\xff\xff" % (_XLS_ERROR_CODE, _XLS_ERROR_CODE),
    re.DOTALL,
)
_ODS_HIDDEN_ROW = re.compile(rb'<table:table-row\s[^>]*table:visibility="(?:collapse|filter)"')
_ODS_ERROR = re.compile(rb':value-type="error"')


class WorkbookMarkers(NamedTuple):
    may_have_hidden_rows: bool
    may_have_errors: bool


def find_workbook_markers(content: BinaryIO) -> WorkbookMarkers:
    """Search all sheets. Another format, such as .xlsb, may have both."""
    if zipfile.is_zipfile(content):
        with zipfile.ZipFile(content) as archive:
            if "content.xml" not in archive.namelist():
                return WorkbookMarkers(may_have_hidden_rows=True, may_have_errors=True)
            data, patterns = archive.read("content.xml"), (_ODS_HIDDEN_ROW, _ODS_ERROR)
    else:
        data, patterns = seek_to_start(content).read(), (_XLS_HIDDEN_ROW, _XLS_ERROR)
    return WorkbookMarkers._make(pattern.search(data) is not None for pattern in patterns)
