// A product's tensor maps.
#pragma once
#include "ptx/tma.cuh"

struct OperandMaps {
    TensorMap full_box, short_box;
};

struct InputMaps {
    OperandMaps a, b;
};

struct Maps : InputMaps {
    TensorMap d;
};
