# Put net.o and net.h here, or name their folder with -DNET_DIR=...; see docs/compile.md.
cmake_minimum_required(VERSION 3.13)
project(classify C)

set(NET_DIR "${CMAKE_CURRENT_SOURCE_DIR}" CACHE PATH "The folder of net.o and net.h")
find_package(Threads REQUIRED)

foreach(program classify benchmark)
    add_executable(${program} ${program}.c "${NET_DIR}/net.o")
    target_compile_features(${program} PRIVATE c_std_11)
    target_include_directories(${program} PRIVATE "${NET_DIR}")
    target_link_libraries(${program} PRIVATE Threads::Threads)
endforeach()
