#include "nccl/reductions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <map>

#include "common/support.h"

namespace emulator {
namespace {

// The upper half of a float, rounded to the nearest even value.
class Bfloat16 {
 public:
  explicit Bfloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    bits_ = std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

// Calls action<Element, Accumulator>() with the C++ types for one of NCCL's.
template <class Action>
void with_types(ncclDataType_t type, Action action) {
  switch (type) {
    case ncclInt8:
      return action.template operator()<int8_t, int64_t>();
    case ncclUint8:
      return action.template operator()<uint8_t, uint64_t>();
    case ncclInt32:
      return action.template operator()<int32_t, int64_t>();
    case ncclUint32:
      return action.template operator()<uint32_t, uint64_t>();
    case ncclInt64:
      return action.template operator()<int64_t, int64_t>();
    case ncclUint64:
      return action.template operator()<uint64_t, uint64_t>();
    case ncclFloat16:
      return action.template operator()<_Float16, float>();
    case ncclBfloat16:
      return action.template operator()<Bfloat16, float>();
    case ncclFloat32:
      return action.template operator()<float, float>();
    case ncclFloat64:
      return action.template operator()<double, double>();
    default:
      complain("skipped kernel: a reduction of NCCL's type %d", type);
  }
}

template <class Number>
Number combine(ncclRedOp_t op, Number left, Number right) {
  switch (op) {
    case ncclProd:
      return left * right;
    case ncclMax:
      return std::max(left, right);
    case ncclMin:
      return std::min(left, right);
    default:
      return left + right;
  }
}

double read_scalar(ncclDataType_t type, const void* address) {
  double value = 0;
  with_types(type, [&]<class Element, class Accumulator>() {
    value = static_cast<Accumulator>(*static_cast<const Element*>(address));
  });
  return value;
}

std::mutex reductions_mutex;
auto& custom_reductions = *new std::map<int, Reduction>;
int next_custom_reduction = ncclNumOps;

}  // namespace

size_t width_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    default:
      return 1;
  }
}

std::optional<Reduction> find_reduction(ncclRedOp_t op) {
  if (static_cast<int>(op) < ncclNumOps) return Reduction{.op = op};
  Lock lock(reductions_mutex);
  const auto found = custom_reductions.find(op);
  if (found == custom_reductions.end()) return std::nullopt;
  return found->second;
}

std::vector<char> premultiplied(const Reduction& reduction, ncclDataType_t type, const void* input,
                                size_t count) {
  if (!reduction.factor && !reduction.factor_on_device) return {};
  const double factor =
      reduction.factor ? *reduction.factor : read_scalar(type, reduction.factor_on_device);
  std::vector<char> product(count * width_of(type));
  with_types(type, [&]<class Element, class Accumulator>() {
    const auto* from = static_cast<const Element*>(input);
    auto* to = reinterpret_cast<Element*>(product.data());
    for (size_t index = 0; index < count; ++index) {
      to[index] = Element(static_cast<Accumulator>(from[index]) * static_cast<Accumulator>(factor));
    }
  });
  return product;
}

void reduce(ncclRedOp_t op, ncclDataType_t type, const std::vector<const void*>& parts,
            void* output, size_t count) {
  with_types(type, [&]<class Element, class Accumulator>() {
    for (size_t index = 0; index < count; ++index) {
      Accumulator total = static_cast<const Element*>(parts[0])[index];
      for (size_t part = 1; part < parts.size(); ++part) {
        total = combine<Accumulator>(op, total, static_cast<const Element*>(parts[part])[index]);
      }
      if (op == ncclAvg) total /= static_cast<Accumulator>(parts.size());
      static_cast<Element*>(output)[index] = Element(total);
    }
  });
}

}  // namespace emulator

using namespace emulator;

extern "C" {

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t) {
  Reduction reduction;
  if (residence == ncclScalarDevice) {
    reduction.factor_on_device = scalar;
  } else {
    reduction.factor = read_scalar(type, scalar);
  }
  Lock lock(reductions_mutex);
  *op = static_cast<ncclRedOp_t>(next_custom_reduction++);
  custom_reductions[*op] = reduction;
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t) {
  Lock lock(reductions_mutex);
  return custom_reductions.erase(op) ? ncclSuccess : ncclInvalidArgument;
}

}  // extern "C"
