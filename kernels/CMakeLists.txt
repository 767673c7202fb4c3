cmake_minimum_required(VERSION 3.18)
project(moesplit LANGUAGES CXX)
include(CheckCXXCompilerFlag)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(kernels STATIC ${runtime_sources} isa/portable.cpp)
target_include_directories(kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kernels PUBLIC Threads::Threads)
# Without contraction the only fused multiply-adds are the written ones, so every tile shape rounds
# alike. Buffers of bytes are read as the layouts that they hold.
target_compile_options(kernels PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing
                                       -Wall -Wextra)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # gcc 12 warns about its own AVX-512 headers.
  target_compile_options(kernels PRIVATE -Wno-maybe-uninitialized -Wno-uninitialized)
endif()

# Compiles one instruction set's kernels, if the compiler knows its first flag.
function(add_isa name)
  check_cxx_compiler_flag(${ARGV1} compiler_has_${name})
  if(compiler_has_${name})
    target_sources(kernels PRIVATE isa/${name}.cpp)
    set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
    target_compile_definitions(kernels PRIVATE MOESPLIT_HAS_${name})
  endif()
endfunction()

option(MOESPLIT_PORTABLE_ONLY "Leave out the other instruction sets, for a quick sanitizer build" OFF)
if(MOESPLIT_PORTABLE_ONLY)
  message(STATUS "Building only the portable kernels")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx_vnni -mavxvnni -mavx2 -mfma -mf16c)
  add_isa(avx512bw -mavx512bw -mavx512f -mavx512vl -mavx512dq -mfma -mf16c
          -mprefer-vector-width=512)
  add_isa(avx512 -mavx512vnni -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c
          -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  # The step's loop and both ends of the hop.
  file(GLOB serving_sources CONFIGURE_DEPENDS loop/*.cpp net/*.cpp fleet/*.cpp)
  add_library(serving STATIC ${serving_sources})
  target_link_libraries(serving PUBLIC kernels ${CMAKE_DL_LIBS})
  target_compile_options(serving PRIVATE -Wall -Wextra)

  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  # Linked in, nanobind has a stable ABI only from Python 3.12. So the part of it that depends on
  # Python's version comes from the nanobind-backend package.
  file(GLOB binding_sources CONFIGURE_DEPENDS python/*.cpp)
  nanobind_add_module(_kernels BACKEND_MODULE nanobind_backend NOSTRIP ${binding_sources})
  target_link_libraries(_kernels PRIVATE serving)
  install(TARGETS _kernels LIBRARY DESTINATION moesplit)
  if(NOT SKBUILD_STATE STREQUAL "editable")
    install(DIRECTORY ../protos/moesplit DESTINATION .)  # each beside its stubs
  endif()
endif()
