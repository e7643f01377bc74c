# Builds the operator library from what ../build.toml lists. For a wheel, scikit-build-core installs
# it. On its own, it puts the library into the source tree, where `library_path()` finds it:
#
#   cmake -S kernels/native -B build/native && cmake --build build/native -j
cmake_minimum_required(VERSION 3.18)
project(fuseline LANGUAGES CXX)

option(FUSELINE_IN_TREE "Copy the library into the source tree" ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

get_filename_component(root "${CMAKE_CURRENT_SOURCE_DIR}" DIRECTORY)
set(package "${root}/fuseline_kernels")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -B -m fuseline_kernels.cmake "${CMAKE_SYSTEM_PROCESSOR}"
  WORKING_DIRECTORY "${root}"
  OUTPUT_FILE "${CMAKE_CURRENT_BINARY_DIR}/manifest.cmake"
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "build.toml can't be read")
endif()
include("${CMAKE_CURRENT_BINARY_DIR}/manifest.cmake")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${root}/build.toml")

include_directories(${library_includes})
add_compile_options(${library_flags})
add_library(fuseline MODULE ${library_sources})
set_target_properties(fuseline PROPERTIES SUFFIX ".so")
find_package(Threads REQUIRED)
target_link_libraries(fuseline PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

foreach(set IN LISTS instruction_sets)
  list(TRANSFORM ${set}_kernels REPLACE ".+" "FUSELINE_KERNEL(\\0)\n")
  list(JOIN ${set}_kernels "" entries)
  file(GENERATE OUTPUT ${set}/kernels.inc CONTENT "${entries}")

  add_library(${set} OBJECT cpu/kernels/table.cpp ${${set}_sources})
  target_include_directories(${set} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${set}")
  target_compile_definitions(${set} PRIVATE FUSELINE_ISA=${set})
  target_compile_options(${set} PRIVATE -ffp-contract=fast -fno-math-errno ${${set}_flags})
  target_link_libraries(fuseline PRIVATE ${set})
endforeach()

if(NOT APPLE)
  # ORT unloads the library with each session's options, but our domain must outlive them.
  target_link_options(fuseline PRIVATE "LINKER:-z,nodelete"
                      "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endif()

if(SKBUILD)
  install(TARGETS fuseline LIBRARY DESTINATION fuseline_kernels)
  install(FILES "${root}/build.toml" DESTINATION fuseline_kernels)
elseif(FUSELINE_IN_TREE)
  # A rename is atomic, and leaves the old file to the processes that have it loaded.
  add_custom_command(
    TARGET fuseline POST_BUILD
    COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:fuseline>" "${package}/new.so"
    COMMAND "${CMAKE_COMMAND}" -E rename "${package}/new.so" "${package}/libfuseline.so")
endif()
