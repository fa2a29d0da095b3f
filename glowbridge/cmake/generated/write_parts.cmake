# Gives the files of a bundle that is compiled during the build the fixed names that its target
# lists, since their real names aren't known while configuring.
#
#   cmake -Dfolder=DIR -Dname=NAME -Dparts=model.o,model.cpp,... -P write_parts.cmake
#
# Writes each file ROLE.ENDING into DIR/parts. It is a copy of the object, or a source that includes
# the bundle's file with that ending. Where the bundle has no such file, the source is empty.
cmake_minimum_required(VERSION 3.20...4.0)

set(model_name "${name}")
file(READ "${folder}/${name}.json" manifest)
string(JSON encoder_name ERROR_VARIABLE ignored GET "${manifest}" text encoder)

file(MAKE_DIRECTORY "${folder}/parts")
string(REPLACE "," ";" parts "${parts}")
foreach(part IN LISTS parts)
  string(REGEX MATCH "^([a-z]+)(.+)$" ignored "${part}")
  set(bundle "${${CMAKE_MATCH_1}_name}")
  set(file "${bundle}${CMAKE_MATCH_2}")
  if(CMAKE_MATCH_2 STREQUAL ".o")
    configure_file("${folder}/${file}" "${folder}/parts/${part}" COPYONLY)
  elseif(EXISTS "${folder}/${file}")
    file(WRITE "${folder}/parts/${part}"
      "#define GLOWBRIDGE_WEIGHTS_STEM \"${folder}/${bundle}.weights\"\n#include \"../${file}\"\n")
  else()
    file(WRITE "${folder}/parts/${part}" "")
  endif()
endforeach()
