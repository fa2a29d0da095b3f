# glowbridge compile models/char_lstm/char_lstm.onnx -o out
# cmake -S examples/complete -B build/complete -DBUNDLE="$PWD/out"
cmake_minimum_required(VERSION 3.18...4.0)
project(complete LANGUAGES CXX)

if(NOT IS_ABSOLUTE "${BUNDLE}")
  message(FATAL_ERROR "Pass -DBUNDLE=DIR, the absolute path of the char_lstm bundle")
endif()
add_subdirectory("${BUNDLE}" bundle)

add_executable(complete complete.cpp)
target_compile_features(complete PRIVATE cxx_std_17)
target_link_libraries(complete PRIVATE char_lstm)

# Without its brackets, the JSON list of ASCII characters is one C++ string literal after another.
set(vocabulary_file "${PROJECT_SOURCE_DIR}/../../models/char_lstm/vocabulary.json")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${vocabulary_file}")
file(READ "${vocabulary_file}" vocabulary)
string(REGEX REPLACE "^\\[(.*)\\]" "\\1" vocabulary "${vocabulary}")
file(CONFIGURE OUTPUT vocabulary.inc CONTENT "@vocabulary@" @ONLY)
target_include_directories(complete PRIVATE "${PROJECT_BINARY_DIR}")
