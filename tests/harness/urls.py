"""Requests as a browser or curl sends them, with no signature but what a URL has."""

import re
from urllib.parse import urlsplit
from xml.etree import ElementTree

from .raw_s3 import connect, receive


def fetch(url, method="GET", headers=None, body=b"", address=None):
    """Sends a request to the URL's host, or to `address` in its place."""
    host = urlsplit(url).netloc
    uri = re.sub("^http://[^/?]*", "", url)
    fields = {"host": host, "content-length": len(body)} | (headers or {})
    lines = [f"{method} {uri} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    with connect(address or host) as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        return receive(connection, method)


def error_fields(response):
    """The elements of an error document, as a strict parser reads them."""
    return {element.tag: element.text for element in ElementTree.fromstring(response.body)}
