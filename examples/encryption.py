"""A payload codec, so that Temporal stores only ciphertext. Every perdure process needs it, with the same key.

Set PERDURE_HISTORY_KEY to the output of `openssl rand -hex 32`, and keep it.

$ PYTHONPATH=examples PERDURE_TEMPORAL_PLUGINS=encryption:plugin perdure worker
"""

import dataclasses
import os
from collections.abc import Sequence

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DefaultFailureConverterWithEncodedAttributes, PayloadCodec
from temporalio.plugin import SimplePlugin

ENCODING = b"binary/encrypted"
cipher = AESGCM(bytes.fromhex(os.environ["PERDURE_HISTORY_KEY"]))


class Codec(PayloadCodec):
    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [encrypt(payload) for payload in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        # What Temporal's own command line sends, such as a Schedule's input, arrives plain.
        return [decrypt(each) if each.metadata.get("encoding") == ENCODING else each for each in payloads]


def encrypt(payload: Payload) -> Payload:
    nonce = os.urandom(12)
    data = nonce + cipher.encrypt(nonce, payload.SerializeToString(), None)
    return Payload(metadata={"encoding": ENCODING}, data=data)


def decrypt(payload: Payload) -> Payload:
    return Payload.FromString(cipher.decrypt(payload.data[:12], payload.data[12:], None))


plugin = SimplePlugin(
    "encryption",
    data_converter=dataclasses.replace(
        pydantic_data_converter,
        payload_codec=Codec(),
        # Without this, the text of a failure passes the codec by.
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    ),
)
