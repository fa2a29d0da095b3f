# Compiles a keyword spotter into Cortex-M4 firmware, and runs that in QEMU:
# cmake -S examples/keyword_spotting -B build/kws -DMODEL="$PWD/kws.onnx"
# cmake --build build/kws --target run
cmake_minimum_required(VERSION 3.21...4.0)
set(CMAKE_TOOLCHAIN_FILE "${CMAKE_CURRENT_SOURCE_DIR}/cortex-m4.cmake")
project(keyword_spotting LANGUAGES CXX)

if(NOT IS_ABSOLUTE "${MODEL}")
  message(FATAL_ERROR "Pass -DMODEL=FILE, the absolute path of a keyword spotting model")
endif()

find_program(GLOWBRIDGE_EXECUTABLE glowbridge REQUIRED)
execute_process(COMMAND "${GLOWBRIDGE_EXECUTABLE}" --cmake-dir OUTPUT_VARIABLE package
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(glowbridge CONFIG REQUIRED PATHS "${package}" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)

# Compiles the model, verifies it on an emulated Cortex-M4, and stops here if it can't fit.
set(kws_WEIGHTS_SECTION .weights)  # board.ld places this section in flash.
glowbridge_add_bundle(kws "${MODEL}" --target cortex-m4 --max-ram 112KiB --max-flash 448KiB)

add_executable(firmware main.cpp startup.cpp)
target_compile_features(firmware PRIVATE cxx_std_17)
target_link_libraries(firmware PRIVATE kws)
target_link_options(firmware PRIVATE -T "${PROJECT_SOURCE_DIR}/board.ld" LINKER:--gc-sections
                    --specs=nano.specs --specs=rdimon.specs -u _printf_float)

# Each model names its tensors differently. Firmware for one model would spell them out.
get_target_property(bundle kws SOURCE_DIR)
file(READ "${bundle}/kws.json" manifest)
string(JSON features GET "${manifest}" inputs 0 accessor)
string(JSON scores GET "${manifest}" outputs 0 accessor)
target_compile_definitions(firmware PRIVATE FEATURES=${features} SCORES=${scores})

add_custom_target(run COMMAND qemu-system-arm -machine mps2-an386 -nographic -semihosting
                              -kernel $<TARGET_FILE:firmware> VERBATIM USES_TERMINAL)
