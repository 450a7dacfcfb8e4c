# Builds llama.cpp's tools, and a back end for them. docs/llama-cpp.md says how.
cmake_minimum_required(VERSION 3.16)
project(ggml_ferrogemm C CXX)

set(LLAMA_CPP "" CACHE PATH "llama.cpp's source")
if(NOT EXISTS "${LLAMA_CPP}/ggml/src/ggml-backend-impl.h")
  message(FATAL_ERROR "-DLLAMA_CPP must name the folder of llama.cpp's source, but is '${LLAMA_CPP}'")
endif()
find_package(ferrogemm 0.1 REQUIRED)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
foreach(part COMMON TOOLS TESTS)
  option(LLAMA_BUILD_${part} "" ON)
endforeach()
option(LLAMA_OPENSSL "" OFF)
# With a back end linked in, most tools would load no other.
option(GGML_BACKEND_DL "" ON)
option(GGML_NATIVE "" OFF)
# Only ggml's own kernels could read the weights that it repacks.
option(GGML_CPU_REPACK "" OFF)
add_subdirectory(${LLAMA_CPP} llama.cpp EXCLUDE_FROM_ALL)

add_library(ggml-ferrogemm MODULE backend.cpp products.cpp)
target_compile_features(ggml-ferrogemm PRIVATE cxx_std_17)
target_include_directories(ggml-ferrogemm PRIVATE ${LLAMA_CPP}/ggml/src)
target_link_libraries(ggml-ferrogemm PRIVATE ferrogemm::ferrogemm ggml-base)

if(GGML_CUDA)
  enable_language(CUDA)
  # ggml_cuda_mul_mat_q. If its arguments change, the link fails.
  set(MMQ _Z19ggml_cuda_mul_mat_qR25ggml_backend_cuda_contextPK11ggml_tensorS3_S3_PS1_PK29ggml_cuda_mm_fusion_args_host)
  target_sources(ggml-cuda PRIVATE cuda_hook.cu products.cpp)
  target_compile_definitions(ggml-cuda PRIVATE MMQ_SYMBOL="${MMQ}")
  target_link_options(ggml-cuda PRIVATE LINKER:--wrap=${MMQ} LINKER:--no-undefined)
  target_link_libraries(ggml-cuda PRIVATE ferrogemm::ferrogemm)
endif()
