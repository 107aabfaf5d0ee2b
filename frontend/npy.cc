#include "frontend/npy.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "frontend/python_literal.h"

namespace detfuse {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr uint32_t kLongestHeader = 1 << 20;  // NumPy stops at 10,000.
constexpr Named<DType> kCodes[] = {{DType::kF32, "f4"}, {DType::kF16, "f2"}, {DType::kBF16, "V2"},
                                   {DType::kI32, "i4"}, {DType::kI64, "i8"}, {DType::kI8, "i1"},
                                   {DType::kU8, "u1"},  {DType::kBool, "b1"}};

// NumPy's other names for each code, on a 64-bit Unix. The first is the one for messages.
constexpr std::pair<std::string_view, std::string_view> kAliases[] = {
    {"f4", "float32 f single"},
    {"f2", "float16 e half"},
    {"V2", "bfloat16"},
    {"i4", "int32 i intc"},
    {"i8", "int64 l q n p int int_ int0 intp long longlong"},
    {"i1", "int8 b byte"},
    {"u1", "uint8 B ubyte"},
    {"b1", "bool ? bool_ bool8"},
    {"f8", "float64 d double float float_"},
    {"f16", "float128 g longdouble"},
    {"i2", "int16 h short"},
    {"u2", "uint16 H ushort"},
    {"u4", "uint32 I uintc"},
    {"u8", "uint64 L Q N P uint uintp ulong ulonglong"},
    {"c8", "complex64 F csingle"},
    {"c16", "complex128 D cdouble complex"},
    {"O8", "object O"}};

Status Unsupported(std::string_view type) {
  return InvalidArgumentError("its type is ", type,
                              "; save it as float32, float16, int32, int64, int8, uint8 or bool");
}

struct Header {
  DType dtype = DType::kF32;
  bool big_endian = false, fortran = false;
  Ints shape;
};

// `descr` is whatever `numpy.dtype` takes, and may be paired with a shape of one element.
Status ReadType(const PythonLiteral& descr, Header& header) {
  if (descr.kind == PythonLiteral::kTuple && descr.items.size() == 2) {
    const auto is_one = [](const PythonLiteral& extent) { return extent.number == 1; };
    const PythonLiteral& shape = descr.items[1];
    if (shape.kind == PythonLiteral::kTuple ? std::ranges::all_of(shape.items, is_one)
                                            : is_one(shape))
      return ReadType(descr.items[0], header);
  }
  if (descr.kind != PythonLiteral::kString) return Unsupported("a structure");
  std::string code = descr.text;
  for (const std::string_view part : {"<", ">", "=", "|", "()", "(1,)", "1", " ", "<", ">", "="}) {
    if (!code.starts_with(part)) continue;
    header.big_endian |= part == ">";
    code.erase(0, part.size());
  }
  if (int bytes = 0; !code.empty() && absl::SimpleAtoi(code.substr(1), &bytes))
    code = Cat(code[0], bytes);
  std::string name = Quoted(descr.text);
  for (const auto& [known, aliases] : kAliases) {
    const std::vector<std::string> names = absl::StrSplit(std::string(aliases), ' ');
    if (code != known && !Contains(names, code)) continue;
    code = known;
    name = Cat(name, " (", names[0], ")");
  }
  const std::optional<DType> dtype = FromName(kCodes, code);
  if (!dtype) return Unsupported(code.starts_with('U') || code.starts_with('S') ? "text" : name);
  header.dtype = *dtype;
  return {};
}

StatusOr<Header> ParseHeader(std::string_view text) {
  ASSIGN_OR_RETURN(const PythonLiteral dict, Annotate(ParsePythonLiteral(text), "its header"));
  std::map<std::string, const PythonLiteral*> fields;
  for (size_t i = 0; dict.kind == PythonLiteral::kDict && i < dict.items.size(); i += 2)
    fields[dict.items[i].text] = &dict.items[i + 1];
  const PythonLiteral *descr = fields["descr"], *shape = fields["shape"],
                      *fortran = fields["fortran_order"];
  if (!descr || !shape) return InvalidArgumentError("its header: the type or shape is missing");
  if (fortran && fortran->kind != PythonLiteral::kBool)
    return InvalidArgumentError("its header: fortran_order is neither True nor False");
  const auto is_integer = [](const PythonLiteral& it) {
    return it.kind == PythonLiteral::kInteger;
  };
  if (shape->kind != PythonLiteral::kTuple || !std::ranges::all_of(shape->items, is_integer))
    return InvalidArgumentError("its header: the shape is not a tuple of integers");
  Header header{.fortran = fortran && fortran->number != 0};
  for (const PythonLiteral& extent : shape->items) header.shape.push_back(extent.number);
  RETURN_IF_ERROR(ReadType(*descr, header));
  return header;
}

}  // namespace

StatusOr<Tensor> DecodeNpy(std::string_view bytes) {
  if (bytes.starts_with("PK\3\4"))
    return InvalidArgumentError(
        "it is a zip archive, such as .npz, not a .npy file; save one array by itself");
  if (!bytes.starts_with(kMagic) || bytes.size() < 12)
    return InvalidArgumentError("it is not a .npy file");
  if (const int version = static_cast<uint8_t>(bytes[6]); version < 1 || version > 3)
    return InvalidArgumentError("it has version ", version,
                                " of the .npy format, and detfuse reads 1 to 3");
  const size_t start = bytes[6] == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, &bytes[8], start - 8);
  if (length > bytes.size() - start) return InvalidArgumentError("it is cut short in its header");
  if (length > kLongestHeader)
    return InvalidArgumentError("its header is past ", kLongestHeader, " bytes");
  ASSIGN_OR_RETURN(Header header, ParseHeader(bytes.substr(start, length)));
  if (header.fortran) std::ranges::reverse(header.shape);
  ASSIGN_OR_RETURN(Tensor tensor,
                   Tensor::FromBytes(header.dtype, header.shape, bytes.substr(start + length)));
  if (header.big_endian) {
    std::byte* const end = tensor.data + tensor.span().end;
    for (std::byte* at = tensor.data; at < end; at += SizeOf(header.dtype))
      std::reverse(at, at + SizeOf(header.dtype));
  }
  if (header.fortran) {
    std::ranges::reverse(tensor.shape);
    std::ranges::reverse(tensor.strides);
  }
  return tensor;
}

StatusOr<std::string> EncodeNpy(const Tensor& tensor) {
  std::string header =
      Cat("{'descr': '<", NameIn(kCodes, tensor.dtype), "', 'fortran_order': False, 'shape': (",
          Join(tensor.shape, ", "), tensor.rank() == 1 ? ",)}" : ")}");
  header.append(63 - (header.size() + 10) % 64, ' ').push_back('\n');
  ASSIGN_OR_RETURN(const std::string data, ToBytes(tensor));
  return Cat(kMagic, '\1', '\0', static_cast<char>(header.size()),
             static_cast<char>(header.size() >> 8), header, data);
}

}  // namespace detfuse
