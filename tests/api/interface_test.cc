// Graphs, options, tensors and statuses, through the public headers.
#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <filesystem>
#include <optional>

#include "tests/api/host.h"

namespace {

using detfuse::CompileOptions;
using detfuse::Execution;
using detfuse::Graph;
using detfuse::Plan;
using testing::ElementsAre;
using testing::HasSubstr;

class Interface : public testing::Test {
 protected:
  Interface() { UseSimulator(); }
  static Graph Model(const detfuse::GraphOptions& options = {}) {
    return Graph::FromBytes(kModel, DETFUSE_DFIR, options);
  }
};

DLTensor OnHost(void* data, std::vector<int64_t>& shape, DLDataType type = kF32) {
  return {data, {kDLCPU, 0}, static_cast<int>(shape.size()), type, shape.data(), nullptr, 0};
}

// Each compilation is cancelled later than the last, until one is not. They share a cache.
TEST_F(Interface, ACompilationCanBeCancelledAnywhereAndSpoilsNothing) {
  const std::string cache = testing::TempDir() + "/detfuse-cancel-" + std::to_string(getpid());
  for (const detfuse_device device : {DETFUSE_CPU, DETFUSE_CUDA}) {
    std::atomic<int> left;
    CompileOptions options;
    options.device = device;
    options.archs = device == DETFUSE_CUDA ? "sm_80" : nullptr;
    options.cache_dir = cache.c_str();
    options.cancel = {[](void* n) -> int32_t { return --*static_cast<std::atomic<int>*>(n) < 0; },
                      &left};
    std::optional<Plan> plan;
    for (int questions = 0; !plan; questions += 1 + questions / 3) {
      left = questions;
      try {
        plan = Model().Compile(options);
        EXPECT_GT(questions, 10);
      } catch (const detfuse::Error& error) {
        ASSERT_EQ(error.code(), DETFUSE_CANCELLED) << error.what();
      }
    }
    Execution execution(*plan);
    Call call(6, 2);
    call.RunOn(execution);
    EXPECT_THAT(call.y, testing::Each(testing::FloatNear(9, 1e-4)));
  }
  std::filesystem::remove_all(cache);
}

TEST_F(Interface, AFrontEndReadsTypesAndChoosesNamesAndLayouts) {
  Graph graph;
  const detfuse_value x = graph.Input("x", "f32[n,8,h,4]");
  graph.SetSource("stem.pool");
  const detfuse_value y = graph.Op("max_pool", {x}, "kernel=[1,1], strides=[2,2]");
  EXPECT_EQ(graph.TypeOf(y), "f32[n,8,(h+1)/2,2]");
  graph.PreferChannelsLast(y);
  graph.Output("y", y);
  const Plan plan = graph.Compile();
  EXPECT_TRUE(plan.output(0)->channels_last);
  EXPECT_THAT(plan.Explain(), HasSubstr("from \"stem.pool\""));
  EXPECT_THAT(ErrorOf([&] { graph.PreferChannelsLast(graph.Input("v", "f32[4]")); }),
              HasSubstr("not a map"));
}

TEST_F(Interface, StagesKeepAPlanFromNeedingItsOwnResult) {
  const size_t first[] = {0}, second[] = {1}, third[] = {2}, both[] = {2, 3}, fifth[] = {4};
  std::vector<detfuse_vertex> vertices = {{nullptr, 0, DETFUSE_LIGHT}, {first, 1, DETFUSE_HEAVY},
                                          {second, 1, DETFUSE_LIGHT},  {third, 1, DETFUSE_HOST},
                                          {both, 2, DETFUSE_LIGHT},    {fifth, 1, DETFUSE_HEAVY}};
  const auto assign = [&] {
    detfuse::internal::Check(detfuse_assign_stages(vertices.data(), vertices.size()));
  };
  assign();
  std::string places;
  for (const detfuse_vertex& vertex : vertices)
    places += std::to_string(vertex.stage) + (vertex.inside ? "+" : "-");
  EXPECT_EQ(places, "0-0+0+1-1-1+");
  vertices[1].operands = second;
  EXPECT_THAT(ErrorOf(assign), HasSubstr("vertex 1: an operand is no earlier vertex"));
  EXPECT_THAT(ErrorOf([] { detfuse::Division("junk"); }), HasSubstr("not an ONNX model"));
}

TEST_F(Interface, AFileInMemoryMustHaveBytes) {
  const detfuse_file files[] = {{"weights", nullptr, 4}, {}};
  detfuse::DivisionOptions options;
  options.files = files;
  EXPECT_THAT(ErrorOf([&] { detfuse::Division("junk", options); }),
              HasSubstr("the bytes of \"weights\" are null"));
}

TEST_F(Interface, AHostsTeamMayBringFewerThreadsThanItIsAskedFor) {
  Graph graph;
  graph.Output("y", graph.Op("neg", {graph.Input("x", "f32[n]")}));
  CompileOptions how;
  how.device = DETFUSE_CPU;
  if (ErrorOf([&] { graph.Compile(how); }).find("LLVM") != std::string::npos) GTEST_SKIP();
  int asked = 0;
  detfuse::ExecutionOptions where;
  where.threads = 5;
  where.team = {[](void* user, void (*work)(void*), void* job, int32_t threads) {
                  *static_cast<int*>(user) = threads;
                  work(job);
                  work(job);
                },
                &asked};
  std::vector<int64_t> shape = {1 << 20};
  std::vector<float> x(shape[0], 1), y(shape[0]);
  Execution(graph.Compile(how), where).Run({OnHost(x.data(), shape)}, {OnHost(y.data(), shape)});
  EXPECT_EQ(asked, 5);
  EXPECT_EQ(y, std::vector<float>(shape[0], -1));
}

TEST_F(Interface, AGraphBuiltOpByOpRunsOnEitherDevice) {
  std::vector<float> bias = {1, 0, 2, 0}, map(32, 3), boxes = {0, 0, 2, 2, NAN, 0, 1, 1};
  std::vector<int64_t> two = {2}, map_shape = {1, 2, 4, 4}, box_shape = {2, 4}, batch = {0, 0};
  Graph graph;
  const detfuse_value x = graph.Input("map", "f32[1,2,h,w]"),
                      b = graph.Input("boxes", "f32[rois,4]");
  const detfuse_value pooled =
      graph.Op("roi_align", {b, graph.Input("batch", "i64[rois]"), x}, "size=[1,1], ratio=2");
  DLTensor every_other = OnHost(bias.data(), two);
  every_other.strides = two.data();
  graph.Output("y", graph.Op("bias_add", {pooled, graph.Constant(every_other)}));
  bias.assign(4, NAN);

  for (const detfuse_device device : {DETFUSE_CUDA, DETFUSE_CPU}) {
    CompileOptions options;
    options.device = device;
    if (ErrorOf([&] { graph.Compile(options); }).starts_with("the CPU back end needs LLVM"))
      continue;
    std::optional<Plan> plan = graph.Compile(options);
    EXPECT_STREQ(plan->input(1)->name, "boxes");
    EXPECT_THAT(plan->output(0)->shape, ElementsAre(-1, 2, 1, 1, 0, 0, 0, 0));
    EXPECT_EQ(plan->input(3), nullptr);
    EXPECT_THAT(plan->Explain(), HasSubstr("roi_align, bias_add"));
    const detfuse::Tensors inputs = {OnHost(map.data(), map_shape), OnHost(boxes.data(), box_shape),
                                     OnHost(batch.data(), two, {kDLInt, 64, 1})};
    std::vector<int64_t> shape = plan->OutputShape(inputs, 0);
    std::vector<float> y(4);
    Execution execution(*plan);
    plan.reset();
    EXPECT_EQ(execution.InvalidBoxes(), 0);
    execution.Run(inputs, {OnHost(y.data(), shape)});
    EXPECT_THAT(y, ElementsAre(4, 5, 1, 2));
    EXPECT_EQ(execution.InvalidBoxes(), 1);
  }
}

TEST_F(Interface, AFailedStepNamesItsCauseAndLeavesTheGraphUsable) {
  Graph graph;
  const detfuse_value x = graph.Input("x", "f32[1,4,8,8]");
  const auto op = [&](const char* name, const std::vector<detfuse_value>& operands,
                      const char* attributes = "") {
    return ErrorOf([&] { graph.Op(name, operands, attributes); });
  };
  EXPECT_THAT(op("relo", {x}), HasSubstr("\"relu\""));
  EXPECT_THAT(op("relu", {7}), HasSubstr("no value 7"));
  EXPECT_THAT(op("relu", {0}), HasSubstr("no value"));
  EXPECT_THAT(op("relu", {Graph().Input("x", "f32[1]")}), HasSubstr("no value"));
  EXPECT_THAT(op("conv", {}), HasSubstr("operands"));
  EXPECT_THAT(op("max_pool", {x}, "kernal=[2,2]"), HasSubstr("no attribute kernal"));
  EXPECT_THAT(op("max_pool", {x}, "kernel=[2,2]} more"), HasSubstr("expected the end"));
  EXPECT_THAT(ErrorOf([&] { graph.Input("z", "f33[1]"); }), HasSubstr("the type of input \"z\""));
  EXPECT_THAT(ErrorOf([&] { graph.Compile(); }), HasSubstr("no outputs"));
  graph.Output("y", graph.Op("cast", {x}, "", "f16"));
  EXPECT_STREQ(graph.Compile().output(0)->type, "f16[1,4,8,8]");
}

TEST_F(Interface, AnImageMayComeAsFrames) {
  const char* text = "graph @g(%x: f32[n,3,8,8]) { %y = relu(%x)  return %y }";
  detfuse::GraphOptions load;
  load.pixels = "letterbox,bgr";
  EXPECT_STREQ(Graph::FromBytes(text, DETFUSE_DFIR, load).Compile().input(0)->type,
               "u8[n,frame_height,frame_width,3]");
  load.pixels = "std=0";
  EXPECT_THAT(ErrorOf([&] { Graph::FromBytes(text, DETFUSE_DFIR, load); }),
              HasSubstr("pixels: std: \"0\" is not above 0"));
}

TEST_F(Interface, OptionsReachTheCompiler) {
  const char *shapes[] = {"x=1,8,5,5", nullptr}, *rules[] = {"conv_mma", nullptr};
  detfuse::GraphOptions load;
  load.shapes = shapes;
  CompileOptions options;
  options.archs = "sm_75,sm_90a";
  options.precision = DETFUSE_FP16;
  options.native_edges = 1;
  options.disable = rules;
  options.cache_dir = "/dev/null/cache";
  std::string log;
  options.log = {[](void* to, const char* text) { *static_cast<std::string*>(to) += text; }, &log};
  const Plan plan = Model(load).Compile(options);
  EXPECT_STREQ(plan.output(0)->type, "f16[1,8,3,3] channels_last");
  EXPECT_THAT(plan.Explain(), testing::ContainsRegex("sm_75:.*conv_tiled.*sm_90a:"));
  EXPECT_THAT(log, HasSubstr("kernels were not cached"));
  rules[0] = "conv_mam";
  EXPECT_THAT(ErrorOf([&] { Model().Compile(options); }), HasSubstr("there is no rule"));
  options.archs = "ampere";
  EXPECT_THAT(ErrorOf([&] { Model().Compile(options); }), HasSubstr("is not sm_60 or later"));
  options.archs = "sm_80";
  options.device = DETFUSE_CPU;
  EXPECT_THAT(ErrorOf([&] { Model().Compile(options); }), HasSubstr("the device is the CPU"));
  detfuse::ExecutionOptions where;
  where.device = 1;
  EXPECT_THAT(ErrorOf([&] { Execution(plan, where); }), HasSubstr("has_device"));
}

TEST_F(Interface, OptionsMayBeOlderOrNewerThanTheLibrary) {
  struct {
    detfuse_compile_options known;
    int64_t later;
  } options = {{sizeof(options)}, 0};
  const auto compile = [&] {
    return ErrorOf([&] {
      Plan(detfuse::internal::Get<detfuse_plan*>(detfuse_compile, Model().get(), &options.known));
    });
  };
  EXPECT_EQ(compile(), "OK");
  options.later = 1;
  EXPECT_THAT(compile(), HasSubstr("does not know"));
  options.known.archs = "not read";
  options.known.size = offsetof(detfuse_compile_options, archs);
  EXPECT_EQ(compile(), "OK");
  options.known.size = 0;
  EXPECT_THAT(compile(), HasSubstr("DETFUSE_OPTIONS"));
}

TEST_F(Interface, BadTensorsAreRefused) {
  Execution execution(Model().Compile());
  const auto error = [&](const std::function<void(Call&)>& spoil) {
    Call call(5, 1);
    spoil(call);
    return ErrorOf([&] { call.RunOn(execution); });
  };
  EXPECT_EQ(error([](Call&) {}), "OK");
  EXPECT_THAT(error([](Call& c) { c.inputs[0].dtype.bits = 64; }), HasSubstr("input 0: its type"));
  EXPECT_THAT(error([](Call& c) { c.inputs[0].shape = nullptr; }), HasSubstr("no shape"));
  EXPECT_THAT(error([](Call& c) { c.x_shape[2] = -5; }), HasSubstr("input 0"));
  EXPECT_THAT(error([](Call& c) { c.inputs[0].data = nullptr; }), HasSubstr("null"));
  EXPECT_THAT(error([](Call& c) { c.inputs.clear(); }), HasSubstr("1 inputs but was given 0"));
  EXPECT_THAT(error([](Call& c) { c.y_shape[3] = 2; }), HasSubstr("but the result is"));
  EXPECT_THAT(error([](Call& c) { c.inputs[0].device.device_type = kDLCUDA; }),
              HasSubstr("output 0 is on the host"));
  EXPECT_THAT(error([](Call& c) { c.inputs[0].device.device_type = kDLMetal; }),
              HasSubstr("a device of type 8"));
}

TEST_F(Interface, AStatusHasItsCodeAndAFailureLeavesNothingToRelease) {
  const auto code = [](detfuse_status* status) {
    const detfuse_code result = detfuse_status_code(status);
    EXPECT_STRNE(detfuse_status_message(status), "");
    detfuse_status_release(status);
    return result;
  };
  auto* plan = reinterpret_cast<detfuse_plan*>(1);
  detfuse_graph* graph = nullptr;
  EXPECT_EQ(code(detfuse_plan_load_memory("\x89"
                                          "DFA",
                                          4, nullptr, &plan)),
            DETFUSE_DAMAGED);
  EXPECT_EQ(plan, nullptr);
  EXPECT_EQ(code(detfuse_compile(nullptr, nullptr, &plan)), DETFUSE_INVALID);
  EXPECT_EQ(code(detfuse_graph_load_file("missing.onnx", nullptr, &graph)), DETFUSE_INVALID);
  EXPECT_EQ(code(detfuse_graph_load_memory("junk", 4, DETFUSE_ONNX, nullptr, &graph)),
            DETFUSE_INVALID);

  CompileOptions options;
  options.cache_dir = "/dev/null/cache";
  options.log.write = [](void*, const char*) { throw 1; };
  EXPECT_EQ(code(detfuse_compile(Model().get(), &options, &plan)), DETFUSE_INTERNAL);
  options = {};
  options.device = DETFUSE_CUDA;
  setenv("DETFUSE_CUDA_DRIVER", "no-such-driver.so", 1);
  EXPECT_EQ(code(detfuse_compile(Model().get(), &options, &plan)), DETFUSE_UNAVAILABLE);
}

}  // namespace
