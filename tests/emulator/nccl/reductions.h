// The arithmetic of collectives.
#pragma once

#include <nccl.h>

#include <optional>
#include <vector>

namespace emulator {

struct Reduction {
  ncclRedOp_t op = ncclSum;

  // A sum may first multiply each rank's input by a factor. The caller gives either its value, or
  // its address on the device, which is read when the kernel runs.
  std::optional<double> factor = std::nullopt;
  const void* factor_on_device = nullptr;
};

size_t width_of(ncclDataType_t type);

// Returns what an operator stands for, whether it is NCCL's own or the caller has made it.
std::optional<Reduction> find_reduction(ncclRedOp_t op);

// Returns the input multiplied by the reduction's factor, or nothing if it has no factor.
std::vector<char> premultiplied(const Reduction& reduction, ncclDataType_t type, const void* input,
                                size_t count);

// Combines the parts in the order given, so every rank gets the same bits. The output may be one
// of the parts.
void reduce(ncclRedOp_t op, ncclDataType_t type, const std::vector<const void*>& parts,
            void* output, size_t count);

}  // namespace emulator
