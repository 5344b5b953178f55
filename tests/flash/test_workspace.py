import pytest

from tensorkiln.project import workspace
from tensorkiln.project.workspace import Toolchain, Workspace
from tensorkiln.support.tools import locate


@pytest.mark.skipif(not locate("west"), reason="needs west")
@pytest.mark.parametrize("folder", [".", "app", "zephyr/samples"])
def test_the_workspace_that_a_plain_west_init_makes(folder, tmp_path, monkeypatch):
    for name in (".west", "app", "zephyr/samples"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / ".west/config").write_text("[manifest]\npath = zephyr\nfile = west.yml\n")
    (tmp_path / "zephyr/west.yml").write_text("manifest:\n  projects: []\n")
    (tmp_path / "zephyr/VERSION").write_text("MAJOR = 4\nMINOR = 1\nPATCHLEVEL = 0\n")
    monkeypatch.delenv("ZEPHYR_BASE", raising=False)
    monkeypatch.chdir(tmp_path / folder)
    assert Workspace.find() == Workspace(tmp_path / "zephyr", (4, 1, 0))


@pytest.mark.parametrize("place", ["zephyr-sdk-0.17.0/cmake", "registered/cmake"])
def test_only_an_unpacked_sdk_is_chosen(place, tmp_path, monkeypatch):
    def variant():
        return Toolchain.find(is_riscv=False).environment["ZEPHYR_TOOLCHAIN_VARIANT"]

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(workspace, "_SDK_HOMES", ["~"])
    for name in ("ZEPHYR_TOOLCHAIN_VARIANT", "ZEPHYR_SDK_INSTALL_DIR"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "zephyr-sdk-0.17.0_linux-x86_64.tar.xz").touch()
    (tmp_path / ".cmake/packages/Zephyr-sdk").mkdir(parents=True)
    (tmp_path / ".cmake/packages/Zephyr-sdk/1").write_text(f"{tmp_path}/registered/cmake\n")
    assert variant() == "gnuarmemb"
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / "Zephyr-sdkConfig.cmake").touch()
    assert variant() == "zephyr"
