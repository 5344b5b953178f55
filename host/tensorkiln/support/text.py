"""Text files, in whichever encoding an editor saved them."""


def decoded(data: bytes) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import

    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
