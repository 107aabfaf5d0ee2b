// Runs an exported torchvision detector on ONNX Runtime with detfuse, and draws its boxes.
#include <onnxruntime_cxx_api.h>
#include <stb/stb_image.h>
#include <stb/stb_image_write.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#ifndef PROVIDER
#define PROVIDER "libdetfuse_ort.so"
#endif

namespace {

constexpr float kLeastScore = 0.5;

struct Image {
  explicit Image(const char* path)
      : pixels(stbi_load(path, &width, &height, nullptr, 3), stbi_image_free) {
    if (!pixels) throw std::runtime_error(std::string(path) + ": " + stbi_failure_reason());
  }
  stbi_uc* At(int x, int y) const {
    return pixels.get() + (static_cast<size_t>(y) * width + x) * 3;
  }

  int width = 0, height = 0;
  std::unique_ptr<stbi_uc, void (*)(void*)> pixels;
};

Ort::Session Open(Ort::Env& env, const char* model) {
  env.RegisterExecutionProviderLibrary("detfuse", PROVIDER);
  const std::unordered_map<std::string, std::string> settings = {{"precision", "fp32"}};
  Ort::SessionOptions options;
  for (const Ort::ConstEpDevice& device : env.GetEpDevices()) {
    if (device.EpName() == std::string("detfuse") &&
        device.EpMetadata().GetValue("device") == std::string("cpu"))
      options.AppendExecutionProvider_V2(env, {device}, settings);
  }
  return {env, model, options};
}

// Planes of red, green and blue, from 0 to 1.
Ort::Value ToTensor(const Image& image) {
  const int64_t shape[] = {3, image.height, image.width};
  Ort::Value tensor = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape, 3);
  float* out = tensor.GetTensorMutableData<float>();
  for (int plane = 0; plane < 3; ++plane) {
    for (int y = 0; y < image.height; ++y) {
      for (int x = 0; x < image.width; ++x)
        *out++ = static_cast<float>(image.At(x, y)[plane]) / 255;
    }
  }
  return tensor;
}

void Draw(const Image& image, const float* box) {
  const auto pixel = [](float at, int size) {
    return std::clamp(static_cast<int>(at), 0, size - 1);
  };
  const int left = pixel(box[0], image.width), top = pixel(box[1], image.height),
            right = pixel(box[2], image.width), bottom = pixel(box[3], image.height);
  const auto paint = [&](int x, int y) { std::ignore = std::copy_n("\0\xff", 3, image.At(x, y)); };
  for (int x = left; x <= right; ++x) paint(x, top), paint(x, bottom);
  for (int y = top; y <= bottom; ++y) paint(left, y), paint(right, y);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) return std::fputs("usage: detect MODEL.onnx IMAGE OUT.png\n", stderr), 2;
  const Image image(argv[2]);
  Ort::Env env;
  Ort::Session session = Open(env, argv[1]);

  const Ort::Value input = ToTensor(image);
  const char *inputs[] = {"image"}, *outputs[] = {"boxes", "labels", "scores"};
  const std::vector<Ort::Value> found =
      session.Run(Ort::RunOptions(), inputs, &input, 1, outputs, 3);
  for (size_t i = 0; i < found[2].GetTensorTypeAndShapeInfo().GetElementCount(); ++i) {
    const float *box = found[0].GetTensorData<float>() + 4 * i,
                score = found[2].GetTensorData<float>()[i];
    if (score < kLeastScore) continue;
    std::printf("label %d, score %.3f, box %.1f %.1f %.1f %.1f\n",
                static_cast<int>(found[1].GetTensorData<int64_t>()[i]), score, box[0], box[1],
                box[2], box[3]);
    Draw(image, box);
  }
  if (!stbi_write_png(argv[3], image.width, image.height, 3, image.pixels.get(), 0))
    throw std::runtime_error(std::string("cannot write ") + argv[3]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "detect: %s\n", error.what());
  return 1;
}
