"""Images, PDFs and text files on their way in: told apart, checked, and cut to a size that every provider takes."""

import base64
import binascii
import hashlib
import io
import logging
import math
import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, WithJsonSchema

from perdure.errors import TOO_LARGE, InvalidRequest, TooLarge
from perdure.text import clean, headline
from perdure.types.messages import AttachmentRef, Given, Message, ToolResult
from perdure.types.requests import MAX_ATTACHMENTS

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 20 * 2**20
MAX_TEXT_BYTES = 2**20
MAX_PIXELS = 120_000_000
_FEWER_PIXELS = {"WEBP": 50_000_000, "AVIF": 50_000_000, "TIFF": 100_000_000}
"""These decoders hold several copies of an image. With these limits, none needs much over 800 MB."""
MAX_PAGES = 100
MAX_IN_A_RESULT = 10
SIDE = 2000
"""The longest side that is sent, in pixels."""
SENT_BYTES = 3_750_000
"""5 MB in base64."""
TOKENS_A_PAGE = 2000

_SENT_AS_THEY_ARE = ("JPEG", "PNG", "WEBP")
_READ = (*_SENT_AS_THEY_ARE, "GIF", "BMP", "TIFF", "AVIF")
_PDF = b"%PDF-"
_TEXT = "text/plain"
_INSTEAD = "Or put it in the workspace, and name it in the message."
_TOKEN = re.compile(r" ?[A-Za-z]{1,7}|[0-9]{1,3}|\s{1,8}| ?.", re.DOTALL)
"""Splits text about as a tokenizer does. A table of figures takes twice the tokens of as much prose."""
_HEIC = rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)"
_MAGIC = re.compile(
    rb"%PDF-|\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi[fs]|" + _HEIC,
    re.DOTALL,
)


_decoder = ThreadPoolExecutor(1, thread_name_prefix="perdure-images")
"""Decodes one image at a time, so that the bound on an image's memory is also the bound on all."""


class _Content(NamedTuple):
    data: bytes
    media_type: str
    tokens: int


def _from_base64(data: Any) -> Any:
    if not isinstance(data, str):
        return data
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("must be base64, with no `data:` before it") from None


class Attachment(Given, frozen=True):
    """An image, a PDF or a text file, for a message to carry or a tool to return."""

    data: Annotated[
        bytes, BeforeValidator(_from_base64), WithJsonSchema({"type": "string", "contentEncoding": "base64"})
    ] = Field(repr=False)
    """The file's bytes, or their base64: at most 20 MiB."""
    media_type: str | None = None
    """What it is said to be. The bytes decide."""
    name: str | None = None

    @classmethod
    def from_url(cls, url: str, name: str | None = None) -> Self:
        """Read a `data:` URL. No other kind is fetched, since it could point into the server's own network."""
        head, _, data = url.partition(",")
        if not re.fullmatch("data:.*;base64", head):
            raise ValueError("must be a `data:` URL in base64; perdure does not fetch URLs")
        return cls(data=_from_base64(data), name=name)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        path = Path(path)
        try:
            with path.open("rb") as file:
                return cls(data=file.read(MAX_BYTES + 1), name=path.name)
        except OSError as error:
            raise InvalidRequest(f"Cannot attach {path}: {error.strerror}.") from None


Attachable = Attachment | AttachmentRef | Path | str


def may_be_image_or_pdf(start: bytes) -> bool:
    """Whether a file that begins with these bytes is worth giving to the libraries for images and PDFs."""
    return bool(_MAGIC.match(start)) or _PDF in start


def prepare(attachment: Attachment) -> AttachmentRef:
    """Make a reference that still has its bytes, or raise `InvalidRequest`. It can take seconds, so use a thread."""
    data = attachment.data
    name = headline(clean(attachment.name or ""), 200)
    subject = name or "The attachment"
    if len(data) > MAX_BYTES:
        raise TooLarge(f"{subject} is over the limit of 20 MiB. Make it smaller, or split it.")
    content = _image(data, subject) or _pdf(data, subject) or _text(data, subject)
    if not content:
        raise InvalidRequest(_why_not(data, subject))
    return AttachmentRef(
        hash=hashlib.sha256(content.data).hexdigest(),
        media_type=content.media_type,
        name=name or f"attachment.{content.media_type.partition('/')[2].replace('plain', 'txt')}",
        size=len(content.data),
        tokens=content.tokens,
        data=content.data,
    )


def prepare_all(attachments: Sequence[Attachable]) -> list[AttachmentRef]:
    if isinstance(attachments, Attachable):
        raise InvalidRequest("attachments: must be a list.")
    if len(attachments) > MAX_ATTACHMENTS:
        raise TooLarge(f"attachments: {len(attachments)} {TOO_LARGE} {MAX_ATTACHMENTS}. Send them in several messages.")
    given = (Attachment.read(each) if isinstance(each, Path | str) else each for each in attachments)
    return [prepare(each) if isinstance(each, Attachment) else each for each in given]


def user_message(text: str, attachments: Sequence[Attachment]) -> Message:
    """Make a user's message, with a note for each refused attachment. An error would block a client's whole thread."""
    text, files = _with_notes(text, attachments)
    return Message(role="user", content=text or ("[See what is attached.]" if files else ""), attachments=files or None)


def tool_result(text: str, attachments: Sequence[Attachment]) -> ToolResult:
    """Make a tool's result. The tool has done its work, so a refused attachment is a note and not an error.

    A text file becomes part of the result's text, which is where secrets are redacted.
    """
    if (surplus := len(attachments) - MAX_IN_A_RESULT) > 0:
        text += f"\n[{surplus} more attachments are left out: a result holds at most {MAX_IN_A_RESULT}.]"
    text, files = _with_notes(text, attachments[:MAX_IN_A_RESULT])
    lines, shown = [text], []
    for file in files:
        lines.append(f"[Attached: {file.name}]")
        if file.data and file.media_type == _TEXT:
            lines.append(file.data.decode())
        else:
            shown.append(file)
    return ToolResult(content="\n".join(filter(None, lines)), attachments=shown or None)


def _with_notes(text: str, attachments: Sequence[Attachment]) -> tuple[str, list[AttachmentRef]]:
    files, notes = [], []
    for attachment in attachments:
        try:
            files.append(prepare(attachment))
        except InvalidRequest as error:
            notes.append(f"[An attachment is left out: {error}]")
    return "\n".join(filter(str.strip, [clean(text), *notes])), files


def _text(data: bytes, name: str) -> _Content | None:
    """Take the file as text. It is always `text/plain`, so that no browser runs one that holds HTML."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    if not text or "\0" in text or data.startswith(_PDF):
        return None
    if len(data) > MAX_TEXT_BYTES:
        raise TooLarge(f"{name} is over the limit of 1 MiB for text. Attach a part of it. {_INSTEAD}")
    return _Content(text.encode(), _TEXT, sum(1 for _ in _TOKEN.finditer(text)))


def _pdf(data: bytes, name: str) -> _Content | None:
    """Take the file as a PDF. One with junk before it, or an owner's password, is written anew for the providers."""
    if _PDF not in data:
        return None
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each flaw that it works around
    try:
        pdf = pypdf.PdfReader(io.BytesIO(data[data.index(_PDF) :]))
        pages = len(pdf.pages)
        if pages <= MAX_PAGES and (pdf.is_encrypted or not data.startswith(_PDF)):
            pypdf.PdfWriter(clone_from=pdf).write(plain := io.BytesIO())
            data = plain.getvalue()
    except pypdf.errors.FileNotDecryptedError:
        raise InvalidRequest(
            f"{name} is encrypted, so a model cannot read it. Save a copy without a password."
        ) from None
    except Exception:  # a parser of damaged files raises whatever it runs into
        return None
    if pages > MAX_PAGES:
        raise TooLarge(f"{name} has {pages} pages, which is over the limit of {MAX_PAGES}. Split it.")
    return _Content(data, "application/pdf", TOKENS_A_PAGE * pages) if pages else None


def _image(data: bytes, name: str) -> _Content | None:
    """Take the file as an image. A flawed one gets a second, lenient reading, as it would in a viewer."""

    def decode() -> _Content | None:
        from PIL import ImageFile

        if content := _decode(data, name, is_flawed=False):
            return content
        # Pillow has this switch only for the whole process.
        before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, True
        try:
            return _decode(data, name, is_flawed=True)
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = before

    return _decoder.submit(decode).result()


def _decode(data: bytes, name: str, *, is_flawed: bool) -> _Content | None:
    from PIL import ExifTags, Image, ImageOps

    def too_large(limit: int) -> TooLarge:
        return TooLarge(f"{name} is over the limit of {limit // 10**6} megapixels. Scale it down.")

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image: Image.Image = Image.open(io.BytesIO(data), formats=_READ)
        kind = image.format or ""
        if image.width * image.height > (limit := _FEWER_PIXELS.get(kind, MAX_PIXELS)):
            raise too_large(limit)
        fits = max(image.size) <= SIDE and len(data) <= SENT_BYTES and image.mode != "CMYK"
        image.draft(None, (SIDE, SIDE))
        image.load()
        if is_flawed and not image.getbbox():
            return None
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if is_flawed or not (kind in _SENT_AS_THEY_ARE and is_upright and fits):
            image = ImageOps.exif_transpose(_scaled_down(image))
            data, kind = _encode(image, is_photo=kind in ("JPEG", "MPO", "AVIF"))
    except Image.DecompressionBombError:
        raise too_large(MAX_PIXELS) from None
    except (OSError, ValueError, SyntaxError, EOFError):
        return None
    return _Content(data, f"image/{kind.lower()}", 85 + image.width * image.height // 750)


def _scaled_down(image: "Image") -> "Image":
    """Fit the image into `SIDE` pixels a side. It is reduced strip by strip, so that there is no second whole copy."""
    import PIL.Image

    factor = max(max(image.size) // SIDE, 1)
    rows = factor * 64
    small = PIL.Image.new("RGBA", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if strip.mode.startswith("I;16"):  # Pillow would clip a 16-bit scan to white
            strip = strip.convert("I").point(lambda level: level / 256).convert("L")
        small.paste(strip.convert("RGBA").reduce(factor), (0, top // factor))
    small.thumbnail((SIDE, SIDE))
    small.info["exif"] = image.getexif().tobytes()
    return small


def _encode(image: "Image", is_photo: bool) -> tuple[bytes, str]:
    """Encode as PNG, which keeps a screenshot's text sharp, or as JPEG if that is too large or it is a photo."""
    import PIL.Image

    if not is_photo:
        image.save(png := io.BytesIO(), "PNG")
        if png.tell() <= SENT_BYTES:
            return png.getvalue(), "PNG"
    on_white = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image)
    on_white.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue(), "JPEG"


def _why_not(data: bytes, name: str) -> str:
    if not data:
        return f"{name} is empty."
    if re.match(_HEIC, data, re.DOTALL):
        return f"{name} is a HEIC image, which models do not take. Export it as JPEG."
    if _MAGIC.match(data):
        return f"{name} is a damaged {'PDF' if data.startswith(_PDF) else 'image'}. Export it again."
    return f"{name} is not an image or a PDF, nor text in UTF-8. If it is text, save it as UTF-8. {_INSTEAD}"
