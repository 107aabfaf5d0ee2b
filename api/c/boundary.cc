#include "api/c/boundary.h"

#include "base/float_mode.h"

struct detfuse_status {
  detfuse_code code;
  std::string message;
};

namespace detfuse {
namespace {

constexpr uint8_t kDLBool = 6;  // Newer than some DLPack headers.
constexpr std::pair<DType, uint8_t> kCodes[] = {{DType::kF32, kDLFloat},   {DType::kF16, kDLFloat},
                                                {DType::kBF16, kDLBfloat}, {DType::kI32, kDLInt},
                                                {DType::kI64, kDLInt},     {DType::kI8, kDLInt},
                                                {DType::kU8, kDLUInt},     {DType::kBool, kDLBool}};

// It needs no memory to return.
detfuse_status out_of_memory{DETFUSE_UNAVAILABLE, "out of memory"};

detfuse_code CodeOf(StatusCode code) {
  return code == StatusCode::kInvalidArgument ? DETFUSE_INVALID
         : code == StatusCode::kUnavailable   ? DETFUSE_UNAVAILABLE
         : code == StatusCode::kDataLoss      ? DETFUSE_DAMAGED
         : code == StatusCode::kCancelled     ? DETFUSE_CANCELLED
                                              : DETFUSE_INTERNAL;
}

std::string NameOf(DLDataType type) {
  constexpr const char* kKinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const int code = type.code, bits = type.bits;
  return Cat(code < std::ssize(kKinds) ? Cat(kKinds[code], bits)
                                       : Cat("DLPack's code ", code, " with ", bits, " bits"),
             type.lanes == 1 ? "" : Cat(" in ", type.lanes, " lanes"));
}

}  // namespace

detfuse_status* Guard(const char* function, std::initializer_list<Given> required,
                      const std::function<Status()>& body) noexcept try {
  // Folded weights, cached kernels and the simulator must not depend on the host's mode.
  const FloatModeScope mode(FE_DFL_MODE);
  try {
    const Status status = std::ranges::any_of(required, &Given::null)
                              ? InvalidArgumentError(function, " was given a null pointer")
                              : body();
    return status.ok() ? nullptr : new detfuse_status{CodeOf(status.code()), Cat(status.message())};
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    return new detfuse_status{DETFUSE_INTERNAL, Cat(function, ": ", error.what())};
  } catch (...) {
    return new detfuse_status{DETFUSE_INTERNAL, Cat(function, ": a callback threw")};
  }
} catch (const std::bad_alloc&) {
  return &out_of_memory;
}

DLDataType ToDLPack(DType type) {
  return {std::ranges::find(kCodes, type, &std::pair<DType, uint8_t>::first)->second,
          static_cast<uint8_t>(8 * SizeOf(type)), 1};
}

StatusOr<Tensor> FromDLPack(const DLTensor& tensor) {
  const DLDataType type = tensor.dtype;
  const auto known = std::ranges::find_if(kCodes, [&](const auto& row) {
    return row.second == type.code && 8 * SizeOf(row.first) == type.bits && type.lanes == 1;
  });
  if (known == std::end(kCodes)) {
    return InvalidArgumentError("its type is ", NameOf(type),
                                "; convert it, since detfuse has no such type");
  }
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank || (tensor.ndim > 0 && tensor.shape == nullptr))
    return InvalidArgumentError("it has no shape of at most ", kMaxRank, " axes");
  Tensor result{known->first, {tensor.shape, tensor.shape + tensor.ndim}};
  RETURN_IF_ERROR(CheckSize(result.shape));
  result.strides.resize(tensor.ndim);
  for (int64_t axis = tensor.ndim - 1, step = 1; axis >= 0; --axis) {
    result.strides[axis] = tensor.strides ? tensor.strides[axis] : step;
    step = SaturatingMul(step, tensor.shape[axis]);
  }
  if (tensor.data != nullptr)
    result.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  return result;
}

StatusOr<std::vector<Tensor>> FromDLPack(const DLTensor* tensors, size_t count, const char* role,
                                         const std::vector<Port>& ports) {
  if (tensors == nullptr && count > 0) return InvalidArgumentError("the ", role, "s are null");
  std::vector<Tensor> all;
  all.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    StatusOr<Tensor> tensor = FromDLPack(tensors[i]);
    if (!tensor.ok()) {
      const std::string port =
          i < ports.size() ? Cat(" (", Quoted(ports[i].name), " is ", ports[i].type, ")") : "";
      return InvalidArgumentError(role, " ", i, ": ", tensor.status().message(), port);
    }
    all.push_back(*std::move(tensor));
  }
  return all;
}

}  // namespace detfuse

const char* detfuse_version() { return DETFUSE_VERSION; }

detfuse_code detfuse_status_code(const detfuse_status* status) {
  return status ? status->code : DETFUSE_OK;
}

const char* detfuse_status_message(const detfuse_status* status) {
  return status ? status->message.c_str() : "";
}

void detfuse_status_release(detfuse_status* status) {
  if (status != &detfuse::out_of_memory) delete status;
}
