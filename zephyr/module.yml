name: tensorkiln
build:
  cmake: zephyr
  kconfig: zephyr/Kconfig
