"""The types of safetensors, and their names in NumPy and torch."""

from typing import NamedTuple


class Dtype(NamedTuple):
    bits: int
    numpy: str
    torch: str
    # Whether NumPy has the type only from the package ml_dtypes.
    is_ml_dtype: bool = False

    @property
    def element_bytes(self) -> int:
        """Of what the frameworks hold. Elements of less than a byte stay packed."""
        return max(self.bits // 8, 1)


def _plain(bits: int, name: str) -> Dtype:
    return Dtype(bits, name, name)


def _ml(bits: int, name: str) -> Dtype:
    return Dtype(bits, name, name, is_ml_dtype=True)


DTYPES = {
    "BOOL": _plain(8, "bool"),
    "U8": _plain(8, "uint8"),
    "I8": _plain(8, "int8"),
    "U16": _plain(16, "uint16"),
    "I16": _plain(16, "int16"),
    "U32": _plain(32, "uint32"),
    "I32": _plain(32, "int32"),
    "U64": _plain(64, "uint64"),
    "I64": _plain(64, "int64"),
    "F16": _plain(16, "float16"),
    "F32": _plain(32, "float32"),
    "F64": _plain(64, "float64"),
    "C64": _plain(64, "complex64"),
    "BF16": _ml(16, "bfloat16"),
    "F8_E4M3": _ml(8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": _ml(8, "float8_e4m3fnuz"),
    "F8_E5M2": _ml(8, "float8_e5m2"),
    "F8_E5M2FNUZ": _ml(8, "float8_e5m2fnuz"),
    "F8_E8M0": _ml(8, "float8_e8m0fnu"),
    "F4": Dtype(4, "uint8", "float4_e2m1fn_x2"),
    "F6_E2M3": Dtype(6, "uint8", "uint8"),
    "F6_E3M2": Dtype(6, "uint8", "uint8"),
}
