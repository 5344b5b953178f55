import pytest

from tensorkiln.errors import ProbeError
from tensorkiln.flash import usb

DK = [usb.UsbDevice("1366:1051", "001050012345", "J-Link", f"/dev/ttyACM{n}") for n in (0, 1)]
OTHER_DK = usb.UsbDevice("1366:1015", "000683999999", "J-Link", "/dev/ttyACM2")
NUCLEO = usb.UsbDevice("0483:374b", "066CFF", "STM32 STLink", "/dev/ttyACM3")


def test_one_probe_with_two_ports_is_one_board():
    assert usb.choose_probe([*DK, NUCLEO], ["1366:*"]) == "001050012345"
    assert usb.choose_probe([NUCLEO], ["1366:*"]) is None
    assert usb.ports_of([NUCLEO, *DK], None, ["1366:*"]) == ["/dev/ttyACM0", "/dev/ttyACM1"]


def test_two_candidates_are_listed():
    with pytest.raises(ProbeError, match=r"(?s)--probe.*001050012345.*000683999999"):
        usb.choose_probe([*DK, OTHER_DK], ["1366:*"])
    with pytest.raises(ProbeError, match=r"(?s)--port.*ttyACM0.*ttyACM2"):
        usb.ports_of([*DK, OTHER_DK], None, ["1366:*"])


def test_the_serial_number_picks_the_port():
    assert usb.ports_of([*DK, OTHER_DK], "683999999", []) == ["/dev/ttyACM2"]
    assert usb.ports_of([*DK, NUCLEO], "066cff", []) == ["/dev/ttyACM3"]


def test_a_probe_without_a_serial_port_is_seen(tmp_path, monkeypatch):
    (tmp_path / "1-2").mkdir()
    for name, text in {"idVendor": "0483", "idProduct": "3748", "serial": "ABC"}.items():
        (tmp_path / "1-2" / name).write_text(f"{text}\n")
    monkeypatch.setattr(usb, "SYSFS", tmp_path)
    assert usb.UsbDevice("0483:3748", "ABC", "") in usb.attached()


@pytest.mark.parametrize(
    ("reported", "known_as"),
    [
        ("W\xffr\x06reWWB\x13 g", "57FF72067265575742132067"),
        (" \xffr\x06reWWB\x13\r\n", "20FF72067265575742130D0A"),
        ("57FF72067265575742132067", "57FF72067265575742132067"),
        ("W\xff", ""),
    ],
)
def test_an_stlink_v2_goes_by_the_number_that_tools_know(reported, known_as, tmp_path, monkeypatch):
    (tmp_path / "1-2").mkdir()
    for name, text in {"idVendor": "0483", "idProduct": "3748", "serial": reported}.items():
        (tmp_path / "1-2" / name).write_bytes(f"{text}\n".encode())
    monkeypatch.setattr(usb, "SYSFS", tmp_path)
    assert usb.choose_probe(usb.attached(), ["0483:3748"]) == known_as
