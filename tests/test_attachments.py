"""A file is made fit for every provider, or refused with the reason."""

import io

import pypdf
import pytest
from PIL import Image

from perdure import Attachment, InvalidRequest
from perdure.attachments import MAX_BYTES, SENT_BYTES, is_attachable, prepare
from tests.samples import HEIC, NOT_A_PNG, photo, picture, saved, scan


def locked():
    pdf = pypdf.PdfWriter(io.BytesIO(scan().data))
    pdf.encrypt("password")
    pdf.write(file := io.BytesIO())
    return Attachment(data=file.getvalue())


def test_a_large_photo_is_scaled_down_and_turned_upright():
    original = photo()

    file = prepare(original)

    assert len(original.data) > 15e6 and len(file.data) == file.size < SENT_BYTES
    assert (file.media_type, Image.open(io.BytesIO(file.data)).size) == ("image/jpeg", (1524, 2000))


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "gif", "bmp", "tiff", "avif"])
def test_the_bytes_decide_the_type(suffix):
    data = picture(name=f"a.{suffix}").data

    file = prepare(Attachment(data=data, media_type="application/pdf", name="a.txt"))

    assert is_attachable(data[:16])
    assert file.media_type == Image.open(io.BytesIO(file.data)).get_format_mimetype()
    assert file.media_type in ("image/png", "image/jpeg", "image/webp")
    assert (file.data == data) == (suffix in ("png", "jpg", "webp"))


def test_a_pdf_counts_by_its_pages_and_its_bytes_are_never_serialised():
    file = prepare(scan(3))

    assert (file.media_type, file.tokens) == ("application/pdf", 6000)
    assert "data" not in file.model_dump_json()


REFUSED = {
    "IMG_1.heic is a HEIC image.*JPEG": lambda: HEIC,
    "notes.png is not an image or a PDF": lambda: NOT_A_PNG,
    "is not an image": lambda: Attachment(data=b""),
    "damaged image": lambda: Attachment(data=picture().data[:60]),
    "damaged PDF": lambda: Attachment(data=b"%PDF-1.7 and no more"),
    "encrypted": locked,
    "101 pages": lambda: scan(101),
    "20 MiB": lambda: Attachment(data=bytes(MAX_BYTES + 1)),
    "megapixels": lambda: saved(Image.new("1", (14_000, 14_000)), "vast.png"),
    "Cannot attach nowhere.png": lambda: Attachment.read("nowhere.png"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_no_model_would_take_is_refused_with_the_reason(reason):
    with pytest.raises(InvalidRequest, match=reason):
        prepare(REFUSED[reason]())


@pytest.mark.parametrize(("kind", "side"), [("TIFF", 100), ("PNG", 2100)])
def test_a_16_bit_scan_keeps_its_greys(kind, side):
    Image.new("I;16", (side, side), 100 * 256).save(scan := io.BytesIO(), kind)
    sent = prepare(Attachment(data=scan.getvalue()))
    assert Image.open(io.BytesIO(sent.data)).convert("L").getpixel((0, 0)) == 100
