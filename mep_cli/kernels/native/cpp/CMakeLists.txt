cmake_minimum_required(VERSION 3.20)
project(mep_native LANGUAGES CXX)

set(MEP_SELF_TEST "" CACHE FILEPATH "Build this program on the numerical code, instead of the library")

include(settings.cmake)

set(objects paths.cc c_entry.cc)
macro(add_vector_path name bytes)
  add_library(rows_${name} OBJECT rows.cc)
  target_compile_definitions(rows_${name} PRIVATE MEP_PATH=path_${name} MEP_NAME="${name}" MEP_VECTOR_BYTES=${bytes})
  target_compile_options(rows_${name} PRIVATE ${ARGN})
  list(APPEND objects $<TARGET_OBJECTS:rows_${name}>)
endmacro()

# `has_bytes` says whether it multiplies integers of 8 bits, beside those of 16.
macro(add_search name bytes has_bytes)
  add_library(search_${name} OBJECT search.cc)
  target_compile_definitions(search_${name} PRIVATE MEP_SEARCHER=search_${name} MEP_VECTOR_BYTES=${bytes} MEP_HAS_BYTES=${has_bytes})
  target_compile_options(search_${name} PRIVATE -fno-math-errno -Wno-ignored-attributes ${ARGN})
  list(APPEND objects $<TARGET_OBJECTS:search_${name}>)
endmacro()

add_vector_path(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mf16c -mbmi -mbmi2 -mpopcnt)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_vector_path(avx2 32 ${avx2})
  add_vector_path(avx512 64 ${avx512})
  add_search(baseline 16 false)
  add_search(avx2 32 false ${avx2})
  add_search(avx512 64 false ${avx512})
  add_search(vnni 64 true ${avx512} -mavx512vnni)
endif()

if(MEP_SELF_TEST)
  # AVX-512's lane count on plain instructions, so that any machine can check that logic.
  add_vector_path(emulated64 64)
  add_search(emulated64 64 true)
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

# The CUDA library is a project of its own, so that no failure in it costs the CPU's library.
find_program(nvcc nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(DEFINED ENV{CUDACXX})
  set(nvcc $ENV{CUDACXX})
endif()
if(nvcc AND NOT "$ENV{MEP_CUDA}" STREQUAL "0")
  set(cuda ${CMAKE_CURRENT_BINARY_DIR}/cuda)
  add_custom_target(mep_cuda ALL VERBATIM
    COMMAND ${CMAKE_COMMAND} -E rm -f ${cuda}/libmep_cuda.so
    COMMAND ${CMAKE_COMMAND} -E env CUDACXX=${nvcc}
            ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_SOURCE_DIR}/cuda -B ${cuda} -G ${CMAKE_GENERATOR}
            -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_BUILD_TYPE=${CMAKE_BUILD_TYPE}
            -Djaxlib=${jaxlib}
            && ${CMAKE_COMMAND} --build ${cuda}
            || ${CMAKE_COMMAND} -E echo "The CUDA kernel did not build, so mep goes without it.")
  install(PROGRAMS ${cuda}/libmep_cuda.so DESTINATION mep_cli/kernels/native OPTIONAL)
endif()
