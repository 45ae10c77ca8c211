"""A program that moves objects by multi-storage-client's provider for cuObject, in the bucket that it is given.

It writes the file "up" as "whole" and, repeated, as "parts". It reads both back, and a range of the second, into files
of those names.
"""

import os
import sys
from pathlib import Path

from multistorageclient_rust import multistorageclient_rust as native

from . import cuobject

PART_BYTES = 5 << 20

# The wheel is built without these five functions. They lead to NVIDIA's library, as the real ones do.
native.cuobj_available = lambda: bool(cuobject.library())
native.cuobj_register_buffer = cuobject.register
native.cuobj_deregister_buffer = cuobject.deregister
native.cuobj_get_rdma_token = cuobject.token
native.cuobj_put_rdma_token = lambda token: None

# The package looks for those functions as it is imported.
from multistorageclient import StorageClient, StorageClientConfig  # noqa: E402
from multistorageclient.types import Range  # noqa: E402

options = {
    "base_path": sys.argv[1],
    "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
    "rdma": {"multipart_chunksize": PART_BYTES},
}
profile = {"storage_provider": {"type": "s3_cuobject", "options": options}}
config = StorageClientConfig.from_dict({"profiles": {"kantele": profile}}, "kantele")
client = StorageClient(config)

data = Path("up").read_bytes()
client.write("whole", data)
client.write("parts", data * 6)
Path("whole").write_bytes(client.read("whole"))
Path("parts").write_bytes(client.read("parts"))
Path("range").write_bytes(client.read("parts", Range(offset=PART_BYTES - 1001, size=70_003)))
