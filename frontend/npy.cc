#include "frontend/npy.h"

#include <algorithm>
#include <cstring>

#include "ir/lexer.h"

namespace detfuse {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::string_view kCodes[] = {"f4", "f2", "V2", "i4",
                                       "i8", "i1", "u1", "b1"};  // By `DType`.

struct Header {
  std::string descr;
  bool fortran = false;
  std::optional<Ints> shape;
};

// The header is a Python dict, whose tokens are also those of the IR once its quotes are double.
StatusOr<Header> ParseHeader(std::string text) {
  std::ranges::replace(text, '\'', '"');
  Lexer lexer(text);
  Header header;
  RETURN_IF_ERROR(lexer.Expect("{"));
  for (; !lexer.Accept("}"); lexer.Accept(",")) {
    ASSIGN_OR_RETURN(const std::string key, lexer.String());
    RETURN_IF_ERROR(lexer.Expect(":"));
    if (key == "descr") {
      ASSIGN_OR_RETURN(header.descr, lexer.String());
    } else if (key == "fortran_order") {
      header.fortran = lexer.Accept("True");
      if (!header.fortran) RETURN_IF_ERROR(lexer.Expect("False"));
    } else {
      RETURN_IF_ERROR(lexer.Expect("("));
      for (header.shape.emplace(); !lexer.Accept(")"); lexer.Accept(",")) {
        ASSIGN_OR_RETURN(header.shape->emplace_back(), lexer.Integer());
      }
    }
  }
  if (header.descr.empty() || !header.shape) return Invalid("the type or shape is missing");
  return header;
}

}  // namespace

StatusOr<Tensor> DecodeNpy(std::string_view bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < 12) return Invalid("it is not a .npy file");
  const size_t start = bytes[6] == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, &bytes[8], start - 8);
  if (length > bytes.size() - start) return Invalid("it is cut short in its header");
  ASSIGN_OR_RETURN(Header header,
                   Annotate(ParseHeader(std::string(bytes.substr(start, length))), "its header"));
  const std::optional<DType> dtype = FromName<DType>(kCodes, header.descr.substr(1));
  if (!dtype) {
    return Invalid("its type is ", Quoted(header.descr),
                   header.descr.ends_with("f8") ? " (float64)" : "",
                   "; save it as float32, float16, int32, int64, int8, uint8 or bool");
  }
  if (header.fortran) std::ranges::reverse(*header.shape);
  ASSIGN_OR_RETURN(Tensor tensor,
                   Tensor::FromBytes(*dtype, *header.shape, bytes.substr(start + length)));
  if (header.descr[0] == '>') {
    std::byte* const end = tensor.data + tensor.span().end;
    for (std::byte* at = tensor.data; at < end; at += SizeOf(*dtype))
      std::reverse(at, at + SizeOf(*dtype));
  }
  if (header.fortran) {
    std::ranges::reverse(tensor.shape);
    std::ranges::reverse(tensor.strides);
  }
  return tensor;
}

StatusOr<std::string> EncodeNpy(const Tensor& tensor) {
  std::string header = Cat("{'descr': '<", kCodes[static_cast<int>(tensor.dtype)],
                           "', 'fortran_order': False, 'shape': (", Join(tensor.shape, ", "),
                           tensor.rank() == 1 ? ",)}" : ")}");
  header.append(63 - (header.size() + 10) % 64, ' ').push_back('\n');
  ASSIGN_OR_RETURN(const std::string data, ToBytes(tensor));
  return Cat(kMagic, '\1', '\0', static_cast<char>(header.size()),
             static_cast<char>(header.size() >> 8), header, data);
}

}  // namespace detfuse
