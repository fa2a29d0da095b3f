# glowbridge_add_bundle(<name> <model> [<flag of `glowbridge compile`>...] [DEPENDS <file>...])
#
# Compiles and verifies a model, and defines the library <name>. That happens while configuring,
# since the bundle brings its own targets, and again when the model, a flag, a file under DEPENDS
# or the version of glowbridge changes. Relative paths start at the current source folder.

# This file lies in PREFIX/lib/pythonX.Y/site-packages/glowbridge/cmake.
find_program(GLOWBRIDGE_EXECUTABLE glowbridge
  HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../../../bin" NO_CMAKE_FIND_ROOT_PATH)
if(NOT GLOWBRIDGE_EXECUTABLE)
  set(glowbridge_FOUND FALSE)
  set(glowbridge_NOT_FOUND_MESSAGE "Put the glowbridge command on PATH, or set GLOWBRIDGE_EXECUTABLE.")
endif()

function(glowbridge_add_bundle name model)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "" DEPENDS)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/glowbridge/${name}")

  execute_process(COMMAND "${GLOWBRIDGE_EXECUTABLE}" --version OUTPUT_VARIABLE recipe)
  string(APPEND recipe "${given_UNPARSED_ARGUMENTS}\n")
  foreach(file IN LISTS model given_DEPENDS)
    get_filename_component(file "${file}" ABSOLUTE)
    file(SHA256 "${file}" digest)
    string(APPEND recipe "${digest} ${file}\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  endforeach()

  set(last_recipe "")
  if(EXISTS "${folder}/recipe.txt")
    file(READ "${folder}/recipe.txt" last_recipe)
  endif()
  if(NOT recipe STREQUAL last_recipe)
    message(STATUS "Compiling ${model} into the bundle ${name}")
    execute_process(
      COMMAND "${GLOWBRIDGE_EXECUTABLE}" compile "${model}" -o "${folder}" --name "${name}"
              ${given_UNPARSED_ARGUMENTS}
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
      RESULT_VARIABLE status)
    if(NOT status EQUAL 0)
      message(FATAL_ERROR "glowbridge could not compile ${model} (${status}); its reason is above.")
    endif()
    file(WRITE "${folder}/recipe.txt" "${recipe}")
  endif()
  add_subdirectory("${folder}" "${folder}.build")
endfunction()
