// Makes a model take 8-bit frames in place of its image. `docs/pixels.md` has the option's words.
#pragma once

#include "ir/graph.h"

namespace detfuse {

struct Pixels {
  enum class Fit { kAsItIs, kLetterbox, kResize };

  std::string input;  // Empty for the one that looks like an image.
  Fit fit = Fit::kAsItIs;
  Ints size;             // Height and width. Empty for the model's own.
  int64_t multiple = 0;  // If set, margins reach only to the next multiple of it.
  bool corner = false;   // Whether the margins all lie to the right and below.
  bool truncate = false;
  float pad = 114;
  bool bgr_frames = false, bgr_model = false;
  float range = 1;  // What 255 becomes, before the next two.
  Numbers mean, std;
  std::string placement;  // If set, the name of an output that says where the picture lies.
};

/// Reads `letterbox=640x640,bgr,mean=0.5,0.4,0.3`.
StatusOr<Pixels> ParsePixels(std::string_view words);

/// The image input keeps its name and its place.
Status TakePixels(Graph& graph, const Pixels& pixels);

/// Where the model resizes `floats`, a cast of the frames, it makes that resize read the frames.
/// It leaves dead nodes.
Status ResizeFramesFirst(Graph& graph, Node& floats);

}  // namespace detfuse
