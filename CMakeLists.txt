cmake_minimum_required(VERSION 3.20)
project(gramlet LANGUAGES CXX)

if(NOT UNIX)
  message(FATAL_ERROR "gramlet needs a POSIX system with GCC or Clang. On Windows, use WSL.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

file(GLOB core_sources CONFIGURE_DEPENDS csrc/*.cpp csrc/isa/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/bindings.cpp$")
add_library(core OBJECT ${core_sources})
target_link_libraries(core PUBLIC Threads::Threads)
# A fused multiply-add would round differently on the CPUs that have one.
target_compile_options(core PUBLIC -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_DOMAIN gramlet csrc/bindings.cpp)
target_link_libraries(_native PRIVATE core)

# The plug-in for llama.cpp. It links neither Python nor ggml.
file(GLOB plugin_sources CONFIGURE_DEPENDS csrc/ggml/*.cpp)
add_library(gramlet-ggml MODULE ${plugin_sources})
target_link_libraries(gramlet-ggml PRIVATE core ${CMAKE_DL_LIBS})

install(TARGETS _native gramlet-ggml LIBRARY DESTINATION gramlet/_kernels)
