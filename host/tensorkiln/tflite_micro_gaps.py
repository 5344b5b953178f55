"""What TensorFlow Lite Micro lacks or gets wrong, by the names of TFLite's operators.

The importer reads this to know whose bits it must match, and `verify` to choose its reference.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# No integer kernel, and mostly none in LiteRT either. We compute the float function.
FLOAT_ONLY = _names("CEIL COS FLOOR NEG POW ROUND SIGN SIN SQRT SQUARE")
# No int16 kernel to match, so we compute int16 in float.
INT8_ONLY = _names(
    """DIV ELU EQUAL EXP GELU GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION LESS LESS_EQUAL LOG
    LOG_SOFTMAX NOT_EQUAL RESIZE_BILINEAR"""
)
# Here and in LiteRT, the integer kernel is wrong at extreme scales or has no answer for some codes.
_WRONG_AT_EXTREMES = _names("DIV HARD_SWISH RSQRT")
# Where the device differs from the integer kernel, the float function decides.
JUDGED_IN_FLOAT = FLOAT_ONLY | _WRONG_AT_EXTREMES

# It may accept the rest and then answer wrongly, so LiteRT stands in for it.
# These take neither uint8, nor quantized weights with float activations.
WEIGHTED = _names(
    """BATCH_MATMUL BIDIRECTIONAL_SEQUENCE_LSTM CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LSTM RNN
    SVDF TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN"""
)
_NO_INTEGERS = _names("EXP GELU LOG REDUCE_PROD SQRT")
_NO_INT16 = _names("REDUCE_MAX REDUCE_MIN")
_NO_OPEN_AXES = _names("FILL SPACE_TO_BATCH_ND")


def gap_in(kind: str, dtype: str, has_open_axis: bool) -> str | None:
    """Why it cannot be the reference for an operator with such a result."""
    if kind in WEIGHTED and dtype == "uint8":
        return f"it has no uint8 {kind}"
    if kind in _NO_INTEGERS and dtype != "float32":
        return f"it has no integer {kind}"
    if kind in _NO_INT16 and dtype == "int16":
        return f"it has no int16 {kind}"
    if kind in _NO_OPEN_AXES and has_open_axis:
        return f"it does not work out the size of a {kind} that depends on an open axis"
    return None
