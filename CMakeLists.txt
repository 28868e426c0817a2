cmake_minimum_required(VERSION 3.20)
project(gramlet LANGUAGES CXX)

if(NOT UNIX)
  message(FATAL_ERROR "gramlet needs a POSIX system with GCC or Clang. On Windows, use WSL.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/isa/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_DOMAIN gramlet ${sources})
target_compile_features(_native PRIVATE cxx_std_20)
target_link_libraries(_native PRIVATE Threads::Threads)
# A fused multiply-add would round differently on the CPUs that have one.
target_compile_options(_native PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra)
install(TARGETS _native LIBRARY DESTINATION gramlet/_kernels)
