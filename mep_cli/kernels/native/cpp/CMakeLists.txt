cmake_minimum_required(VERSION 3.20)
project(mep_native LANGUAGES CXX)

set(MEP_SELF_TEST "" CACHE FILEPATH "Build this program on the numerical code, instead of the library")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Exactness needs each operation rounded as written. Lanes without a row compute on leftovers,
# whose integers may wrap.
string(APPEND CMAKE_CXX_FLAGS " -ffp-contract=off -fwrapv -fno-strict-aliasing")
string(APPEND CMAKE_CXX_FLAGS " -Wall -Wno-parentheses -Wno-psabi")

find_package(Threads REQUIRED)
link_libraries(Threads::Threads)

set(objects paths.cc c_entry.cc)
macro(add_vector_path name bytes)
  add_library(rows_${name} OBJECT rows.cc)
  target_compile_definitions(rows_${name} PRIVATE MEP_ENTRY=project_rows_${name} MEP_VECTOR_BYTES=${bytes})
  target_compile_options(rows_${name} PRIVATE ${ARGN})
  list(APPEND objects $<TARGET_OBJECTS:rows_${name}>)
endmacro()

add_vector_path(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mf16c -mbmi -mbmi2 -mpopcnt)
  add_vector_path(avx2 32 ${avx2})
  add_vector_path(avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(MEP_SELF_TEST)
  # AVX-512's lane count on plain instructions, so that any machine can check that logic.
  add_vector_path(emulated64 64)
  add_executable(self_test ${MEP_SELF_TEST} ${objects})
  target_include_directories(self_test PRIVATE .)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

add_library(mep_native MODULE xla_entry.cc ${objects})
set_target_properties(mep_native PROPERTIES SUFFIX .so)
target_include_directories(mep_native SYSTEM PRIVATE ${jaxlib}/include)
install(TARGETS mep_native LIBRARY DESTINATION mep_cli/kernels/native)

add_subdirectory(cuda)
