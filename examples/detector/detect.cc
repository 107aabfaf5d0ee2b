// `detect MODEL.dfa PHOTO` prints what a detector finds. Compile the model with `--pixels`, so that
// it takes the photograph as it is. The boxes are in the model's own units.
#include <stb/stb_image.h>

#include <cinttypes>
#include <cstdio>
#include <detfuse/detfuse.hpp>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: detect MODEL.dfa PHOTO");
  int width = 0, height = 0;
  const std::unique_ptr<uint8_t, void (*)(void*)> pixels(
      stbi_load(argv[2], &width, &height, nullptr, 3), stbi_image_free);
  if (!pixels) throw std::runtime_error(std::string(argv[2]) + ": " + stbi_failure_reason());

  detfuse::Execution detector(detfuse::Plan::Load(argv[1]));
  const detfuse::TensorView image(pixels.get(), {1, height, width, 3});
  const detfuse::Outputs found = detector.Run({{"image", image}});

  for (int64_t i = 0; i < found["scores"].size(); ++i) {
    const float score = found["scores"].data<float>()[i];
    const float* box = found["boxes"].data<float>() + 4 * i;
    if (score < 0.7F) continue;
    std::printf("label %" PRId64 ", score %.3f, box %.3f %.3f %.3f %.3f\n",
                found["labels"].data<int64_t>()[i], score, box[0], box[1], box[2], box[3]);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
