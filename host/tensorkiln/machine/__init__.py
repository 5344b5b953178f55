"""The one model of a chip's timing, which the meter and the compiler both ask. It needs no TVM.

`instructions` says what an instruction reads and writes, `pipeline` and `cores/` how long a core
takes for it, and `memories` what flash and caches add.
"""
