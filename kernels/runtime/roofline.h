// Measures the two limits of this machine, on all of a pool's threads.
#pragma once

#include <cstddef>

#include "runtime/cpu.h"

namespace moesplit {

// Bytes per second, in the best of a few passes over a buffer of this size.
double MeasureReads(Cpu& cpu, size_t bytes);

// int8 operations per second, a multiply-add being two, in the best of a few runs.
double MeasureDots(Cpu& cpu);

}  // namespace moesplit
