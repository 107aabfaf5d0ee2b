// The C++ header's tensors, ports by name, and the run that allocates its outputs.
#include <gmock/gmock.h>

#include "tests/api/host.h"

namespace {

using detfuse::Execution;
using detfuse::HostTensor;
using detfuse::TensorView;
using testing::ElementsAre;
using testing::HasSubstr;

template <class T>
std::vector<T> Elements(const TensorView& tensor) {
  return {tensor.data<T>(), tensor.data<T>() + tensor.size()};
}

// `columns` is bounded along its last axis, so the room that is allocated has gaps.
class Named : public testing::TestWithParam<detfuse_device> {
 protected:
  static detfuse::Plan Compile() {
    UseSimulator();
    detfuse::CompileOptions options;
    options.device = GetParam();
    return detfuse::Graph::FromBytes(R"(graph @g(%x: f32[2,n], %keep: bool[n]) {
      %places = nonzero(%keep) {count=k}  %columns = slice(%x) {axis=1, count=k}
      return %columns, %places })",
                                     DETFUSE_DFIR)
        .Compile(options);
  }

  const float values_[6] = {1, 2, 3, 4, 5, 6};
  const bool keep_[3] = {true, false, true}, none_[3] = {};
  const TensorView x_{values_, {2, 3}};
  Execution execution_{Compile()};
};

TEST_P(Named, OutputsAreDenseAndHaveTheirTrueShapes) {
  const detfuse::Outputs found = execution_.Run({{"keep", {keep_, {3}}}, {"x", x_}});
  EXPECT_THAT(found["columns"].shape(), ElementsAre(2, 2));
  EXPECT_THAT(Elements<float>(found["columns"]), ElementsAre(1, 2, 4, 5));
  EXPECT_EQ(found[1].at<int64_t>(1, 0), 2);
  EXPECT_THAT(execution_.Run({x_, TensorView(none_, {3})})[0].shape(), ElementsAre(2, 0));
  EXPECT_THAT(Elements<float>(found[0]), ElementsAre(1, 2, 4, 5));
}

TEST_P(Named, AViewMayHaveStrides) {
  const TensorView transposed(values_, {2, 3}, {1, 2});
  EXPECT_EQ(transposed.at<float>(1, 2), 6);
  EXPECT_THAT(Elements<float>(execution_.Run({transposed, TensorView(keep_, {3})})[0]),
              ElementsAre(1, 3, 2, 4));
}

TEST_P(Named, AnOutputOutlivesTheTemporaryThatHeldIt) {
  const TensorView keep(keep_, {3});
  const auto& bound = execution_.Run({x_, keep})["columns"];
  const TensorView view = execution_.Run({x_, keep})[0];
  execution_.Run({TensorView(values_, {2, 3}, {1, 2}), keep});
  EXPECT_THAT(Elements<float>(bound), ElementsAre(1, 2, 4, 5));
  EXPECT_THAT(Elements<float>(view), ElementsAre(1, 2, 4, 5));
}

TEST_P(Named, EachMistakeIsNamed) {
  const auto error = [&](const std::vector<detfuse::Input>& inputs) {
    return ErrorOf([&] { execution_.Run(inputs)["boxes"]; });
  };
  const TensorView keep(keep_, {3});
  EXPECT_EQ(error({{"image", x_}}), R"(the model has no input "image"; it has "x" "keep")");
  EXPECT_EQ(error({{"x", x_}}), R"(input "keep" was not given)");
  EXPECT_EQ(error({x_, {"x", x_}}), R"(input "x" was given twice)");
  EXPECT_EQ(error({x_, keep, keep}), "the model has only 2 inputs");
  EXPECT_THAT(error({keep, x_}), HasSubstr("\"x\""));
  EXPECT_THAT(error({x_, keep}), HasSubstr(R"(no output "boxes"; it has "columns")"));
}

TEST(APlanForBothDevices, IsSavedWholeAndLoadedForEither) {
  UseSimulator();
  detfuse::CompileOptions how;
  how.archs = "sm_80,portable";
  const detfuse::Plan compiled = detfuse::Graph::FromBytes(kModel, DETFUSE_DFIR).Compile(how);
  EXPECT_EQ(compiled.device(), DETFUSE_CUDA);
  const std::string path = testing::TempDir() + "/detfuse-both-" + std::to_string(getpid());
  compiled.Save(path);
  for (const detfuse_device device : {DETFUSE_AUTO, DETFUSE_CUDA, DETFUSE_CPU}) {
    detfuse::ArtifactOptions options;
    options.device = device;
    const detfuse::Plan plan = detfuse::Plan::Load(path, options);
    EXPECT_EQ(plan.device(), device == DETFUSE_AUTO ? DETFUSE_CUDA : device);
    detfuse::ExecutionOptions simulated;
    simulated.simulated = 1;
    EXPECT_THAT(ErrorOf([&] { Execution(plan, simulated); }),
                HasSubstr(device == DETFUSE_CPU ? "the plan took the CPU" : "OK"));
    const Call call(6, 2);
    EXPECT_THAT(Elements<float>(Execution(plan).Run({call.inputs[0]})[0]),
                testing::Pointwise(testing::FloatNear(1e-4), call.expected));
  }
  std::remove(path.c_str());
}

INSTANTIATE_TEST_SUITE_P(On, Named, testing::Values(DETFUSE_CPU, DETFUSE_CUDA));

TEST(AHostTensor, OwnsItsElementsAndChecksTheirUse) {
  const HostTensor copy = [] {
    const HostTensor tensor = HostTensor::Of<int32_t>({2, 3});
    tensor.at<int32_t>(1, 2) = 7;
    return HostTensor(tensor);
  }();
  EXPECT_EQ(copy.data<int32_t>()[5], 7);
  EXPECT_EQ(ErrorOf([&] { copy.data<float>(); }), "the tensor holds int32, not float32");
  EXPECT_THAT(ErrorOf([&] { copy.at<int32_t>(2, 0); }), HasSubstr("index 2 is outside"));
  EXPECT_THAT(ErrorOf([&] { copy.at<int32_t>(0); }), HasSubstr("has 2 axes"));
  EXPECT_THAT(ErrorOf([] { HostTensor::Of<float>({-1}); }), HasSubstr("negative"));
  EXPECT_THAT(ErrorOf([] { HostTensor::Of<float>({1LL << 31, 1LL << 31}); }), HasSubstr("large"));
}

}  // namespace
