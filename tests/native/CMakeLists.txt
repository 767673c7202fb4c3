cmake_minimum_required(VERSION 3.18)
project(driver LANGUAGES CXX)

add_subdirectory(../../kernels kernels)
add_executable(driver driver.cpp)
target_compile_features(driver PRIVATE cxx_std_20)
target_link_libraries(driver PRIVATE kernels)
