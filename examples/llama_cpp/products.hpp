// ggml's MUL_MAT and MUL_MAT_ID as calls of ferrogemm.
#pragma once

#include <ggml.h>

#include <ferrogemm.hpp>
#include <vector>

// The calls that compute a node, or none if it is no product that they can describe. Its data need not be allocated.
std::vector<ferrogemm::Linear> calls_of(const ggml_tensor& node);
