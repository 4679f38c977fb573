// Device memory is host memory, which the emulator keeps a table of.
#pragma once

namespace emulator {

// Changes how much of the device's memory cudaMemGetInfo() reports as used.
void account_memory(int device, long bytes);

}  // namespace emulator
