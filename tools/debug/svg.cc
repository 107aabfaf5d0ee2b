// Lays out a diagram in layers. An arrow that crosses layers gets a waypoint in each, so that it
// passes between the boxes.
#include <climits>
#include <ranges>

#include "tools/debug/diagram.h"

namespace detfuse {
namespace {

constexpr int kCharacter = 7, kLine = 14, kPad = 6, kGap = 14, kLayerGap = 24;

constexpr double kPull = 0.7;  // Toward the middle, so that a long graph does not drift sideways.

struct Spot {
  int layer, width = 0, height = 0;
  double x = 0;  // Of its middle.
  std::vector<int> above = {}, below = {};
};

class Drawing {
 public:
  explicit Drawing(const Diagram& diagram) : diagram_(diagram) {
    for (const Box& box : diagram) {
      Spot spot{0, 0, static_cast<int>(box.lines.size()) * kLine + kPad};
      for (const std::string& line : box.lines)
        spot.width = std::max<int>(spot.width, line.size() * kCharacter + 2 * kPad);
      for (const int source : box.sources)
        spot.layer = std::max(spot.layer, spots_[source].layer + 1);
      spots_.push_back(spot);
    }
    Sink();
    for (size_t i = 0; i < diagram.size(); ++i) {
      for (const int source : diagram[i].sources) Route(source, i);
    }
    for (size_t i = 0; i < spots_.size(); ++i) {
      layers_.resize(std::max<size_t>(layers_.size(), spots_[i].layer + 1));
      layers_[spots_[i].layer].push_back(i);
    }
    for (int sweep = 0; sweep < 4; ++sweep) {
      for (std::vector<int>& layer : layers_) Arrange(layer, &Spot::above);
      for (std::vector<int>& layer : std::views::reverse(layers_)) Arrange(layer, &Spot::below);
    }
    for (std::vector<int>& layer : layers_) Arrange(layer, &Spot::above);
  }

  std::string Svg() const {
    double left = 1e9, right = -1e9;
    std::vector<int> tops = {kGap};
    for (const std::vector<int>& layer : layers_) {
      int height = 0;
      for (const int i : layer) {
        height = std::max(height, spots_[i].height);
        left = std::min(left, spots_[i].x - spots_[i].width / 2.0 - kGap);
        right = std::max(right, spots_[i].x + spots_[i].width / 2.0 + kGap);
      }
      tops.push_back(tops.back() + height + kLayerGap);
    }
    const auto x = [&](const Spot& spot) { return static_cast<int>(spot.x - left); };
    std::string svg = Cat("<svg viewBox='0 0 ", static_cast<int>(right - left), " ", tops.back(),
                          "' width='", static_cast<int>(right - left),
                          "' style='min-width:", static_cast<int>((right - left) * 0.6), "px'>");
    for (const Spot& from : spots_) {
      const int bottom = tops[from.layer + 1] - kLayerGap;
      for (const int next : from.below) {
        const Spot& to = spots_[next];
        const int top = tops[to.layer], middle = (bottom + top) / 2;
        svg += Cat("<path d='M", x(from), " ", tops[from.layer] + from.height, "V", bottom, "C",
                   x(from), " ", middle, " ", x(to), " ", middle, " ", x(to), " ", top,
                   to.height > 0 ? "m-3-5l3 5l3-5" : "", "'/>");
      }
    }
    for (size_t i = 0; i < diagram_.size(); ++i)
      svg += Draw(diagram_[i], spots_[i], x(spots_[i]), tops[spots_[i].layer]);
    return svg + "</svg>";
  }

 private:
  // What follows from one input or constant alone moves down to just above its first reader.
  void Sink() {
    std::vector<bool> alone;
    for (const Box& box : diagram_)
      alone.push_back(box.sources.empty() ||
                      (box.sources.size() == 1 && alone[*box.sources.begin()]));
    std::vector<int> lowest(diagram_.size(), INT_MAX);
    for (int i = std::ssize(diagram_) - 1; i >= 0; --i) {
      if (alone[i] && lowest[i] != INT_MAX) spots_[i].layer = lowest[i];
      for (const int source : diagram_[i].sources)
        lowest[source] = std::min(lowest[source], spots_[i].layer - 1);
    }
  }

  // Arrows from one box share their waypoints.
  void Route(int from, int to) {
    constexpr size_t kMaxWaypoints = 200'000;  // Past these, arrows go straight.
    int at = from;
    for (int layer = spots_[from].layer + 1;
         layer < spots_[to].layer && waypoints_.size() < kMaxWaypoints; ++layer) {
      const auto [entry, fresh] = waypoints_.try_emplace({from, layer}, spots_.size());
      if (fresh) {
        spots_.push_back({layer});
        Link(at, entry->second);
      }
      at = entry->second;
    }
    Link(at, to);
  }

  void Link(int from, int to) {
    spots_[from].below.push_back(to);
    spots_[to].above.push_back(from);
  }

  // Each spot goes as near the mean of its neighbours as the others allow: those that would overlap
  // form a row, which is centred on their wishes.
  void Arrange(std::vector<int>& layer, std::vector<int> Spot::* neighbours) {
    for (const int i : layer) {
      const std::vector<int>& others = spots_[i].*neighbours;
      if (!others.empty()) spots_[i].x = 0;
      for (const int other : others) spots_[i].x += kPull * spots_[other].x / others.size();
    }
    std::ranges::stable_sort(layer, {}, [&](int i) { return spots_[i].x; });
    struct Row {
      double sum;  // Of the shifts that its spots wish for.
      int count;
    };
    std::vector<Row> rows;
    double packed = 0;
    for (const int i : layer) {
      Spot& spot = spots_[i];
      const double middle = packed + spot.width / 2.0;
      Row row{std::exchange(spot.x, middle) - middle, 1};
      for (; !rows.empty() && rows.back().sum / rows.back().count > row.sum / row.count;
           rows.pop_back())
        row = {row.sum + rows.back().sum, row.count + rows.back().count};
      rows.push_back(row);
      packed += spot.width + kGap;
    }
    for (auto next = layer.begin(); const Row& row : rows) {
      for (int i = 0; i < row.count; ++i) spots_[*next++].x += row.sum / row.count;
    }
  }

  static std::string Draw(const Box& box, const Spot& spot, int x, int top) {
    std::string svg =
        Cat("<title>", Escaped(box.tip), "</title><rect x='", x - spot.width / 2, "' y='", top,
            "' width='", spot.width, "' height='", spot.height, "' rx='",
            box.look == Box::kPort ? 14 : 4, "' fill='", NameIn(kFills, box.look), "'/>");
    for (int y = top; const std::string& line : box.lines) {
      y += kLine;
      svg += Cat("<text x='", x, "' y='", y, "'>", Escaped(line), "</text>");
    }
    return box.link.empty() ? Cat("<g>", svg, "</g>\n")
                            : Cat("<a href='#", Escaped(box.link), "'>", svg, "</a>\n");
  }

  const Diagram& diagram_;
  std::vector<Spot> spots_;  // The boxes, and then the waypoints.
  std::vector<std::vector<int>> layers_;
  std::map<std::pair<int, int>, int> waypoints_;  // By their box and layer.
};

}  // namespace

std::string ToSvg(const Diagram& diagram) { return Drawing(diagram).Svg(); }

}  // namespace detfuse
