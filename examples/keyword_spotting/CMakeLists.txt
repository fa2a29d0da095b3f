# cmake -S examples/keyword_spotting -B build/kws -DMODEL="$PWD/kws.onnx"
# cmake --build build/kws --target run
cmake_minimum_required(VERSION 3.21...4.0)
set(CMAKE_TOOLCHAIN_FILE "${CMAKE_CURRENT_SOURCE_DIR}/cortex-m4.cmake")
project(keyword_spotting LANGUAGES CXX)

if(NOT IS_ABSOLUTE "${MODEL}")
  message(FATAL_ERROR "Pass -DMODEL=FILE, the absolute path of a keyword spotting model")
endif()

# Compiles the model, verifies it on an emulated Cortex-M4, and stops here if it can't fit.
find_program(GLOWBRIDGE glowbridge REQUIRED)
set(bundle "${PROJECT_BINARY_DIR}/bundle")
execute_process(COMMAND "${GLOWBRIDGE}" compile "${MODEL}" -o "${bundle}" --name kws
                        --target cortex-m4 --max-ram 112KiB --max-flash 448KiB
                COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${MODEL}")

set(kws_WEIGHTS_SECTION .weights)  # which board.ld places
add_subdirectory("${bundle}" kws)

add_executable(firmware main.cpp startup.cpp)
target_compile_features(firmware PRIVATE cxx_std_17)
target_link_libraries(firmware PRIVATE kws)
target_link_options(firmware PRIVATE -T "${PROJECT_SOURCE_DIR}/board.ld" LINKER:--gc-sections
                    --specs=nano.specs --specs=rdimon.specs -u _printf_float)

# Each model names its tensors differently. Firmware for one model would spell them out.
file(READ "${bundle}/kws.json" manifest)
string(JSON features GET "${manifest}" inputs 0 accessor)
string(JSON scores GET "${manifest}" outputs 0 accessor)
target_compile_definitions(firmware PRIVATE FEATURES=${features} SCORES=${scores})

add_custom_target(run COMMAND qemu-system-arm -machine mps2-an386 -nographic -semihosting
                              -kernel $<TARGET_FILE:firmware> VERBATIM USES_TERMINAL)
