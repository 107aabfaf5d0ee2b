// Pasting masks.
#include "ops/masks.h"
#include "tests/fuzz/maker.h"

namespace detfuse {

// Each channel of each image is a mask. Some boxes are inside out, or off the image.
Node* PasteStep(Maker& make, Node* x) {
  const Shape& shape = x->type.shape;
  const int64_t count = Maker::Fixed(shape[0] * shape[1]);
  const auto type = make.Pick<DType>({DType::kI64, DType::kI32});
  Node* boxes =
      make.Add(op::kConcat,
               {make.Constant({count, 2}, -4, 6, type), make.Constant({count, 2}, -1, 14, type)},
               {{attr::kAxis, 1}});
  const Shape image = {shape[3] + make.Below(4), 1 + make.Below(12)};
  Node* masks = make.Reshape(x, {count, shape[2], shape[3]});
  Node* pasted = make.Add(op::kPasteMasks, {masks, boxes}, {{attr::kShape, image}});
  return make.Reshape(pasted, {shape[0], shape[1], image[0], image[1]});
}

}  // namespace detfuse
