# The RPC server as the library tensorkiln::rpc, alone or through add_subdirectory(), which also
# defines tensorkiln_add_model().
cmake_minimum_required(VERSION 3.20)
include(cmake/tensorkiln.cmake) # first, as it finds the C compiler for a project of C++ alone
project(tensorkiln LANGUAGES C)

set(TENSORKILN_PORT "" CACHE STRING "Files in firmware/ports to include, such as posix.c")
set(TENSORKILN_PORT_DEFINES "" CACHE STRING "The port's settings, such as KILN_CLOCK_HZ=25000000")

list(TRANSFORM TENSORKILN_PORT PREPEND firmware/ports/ OUTPUT_VARIABLE port_sources)
add_library(tensorkiln_rpc STATIC
  firmware/rpc/calls.c firmware/rpc/frame.c firmware/rpc/server.c ${port_sources})
if(NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set_target_properties(tensorkiln_rpc PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
add_library(tensorkiln::rpc ALIAS tensorkiln_rpc)

target_include_directories(tensorkiln_rpc PUBLIC firmware/rpc firmware/ports)
target_compile_definitions(tensorkiln_rpc PUBLIC ${TENSORKILN_PORT_DEFINES})
set_target_properties(tensorkiln_rpc PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  target_compile_options(tensorkiln_rpc PRIVATE -Os -Wall -Wextra -Werror)
endif()
